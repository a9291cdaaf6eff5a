#ifndef OPSCRIPT_KERNELS_1
#define OPSCRIPT_KERNELS_1

// Without this, a kernel named like a function of the C library, such as `step`, would give way to that function.
#ifdef __ELF__
#define OPSCRIPT_KERNEL __attribute__((visibility("protected")))
#else
#define OPSCRIPT_KERNEL
#endif

// `opscript_run` calls a kernel, and makes a status of any C++ exception that it throws.
#if defined(__cplusplus) && (defined(__cpp_exceptions) || defined(_CPPUNWIND))
#include <exception>
extern "C"
#ifdef __ELF__  // Glue that is compiled as C finds it in the object file of any C++ kernel.
__attribute__((used, visibility("hidden")))
#endif
inline int opscript_catch(opscript_boxed kernel, opscript_call *call, void *const *arguments, void *const *results) {
    try {
        return kernel(call, arguments, results);
    } catch (const std::exception &error) {
        return opscript_fail(call, "%s", error.what());
    } catch (...) {
        return opscript_fail(call, "the kernel threw a C++ exception");
    }
}
#define opscript_run opscript_catch
#elif defined(__ELF__) && !defined(__cplusplus)
__attribute__((weak, visibility("hidden")))
int opscript_catch(opscript_boxed kernel, opscript_call *call, void *const *arguments, void *const *results);
#define opscript_run(kernel, ...) (opscript_catch ? opscript_catch(kernel, __VA_ARGS__) : kernel(__VA_ARGS__))
#else
#define opscript_run(kernel, ...) kernel(__VA_ARGS__)
#endif

#endif
