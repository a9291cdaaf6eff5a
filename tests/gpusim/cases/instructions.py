"""Single instructions on every pair of edge values and on random ones: as PTX, and as LLVM chooses to write them."""

import functools
import re
from itertools import product
from typing import NamedTuple

import arrays
import libcuda
import numpy as np
from cases.common import Close, decode, encode, group, noise, uniform

COUNT = 4096
INTEGERS, FLOATS, HALVES = (
    ["s16", "u16", "s32", "u32", "s64", "u64"],
    ["f32", "f64"],
    ["f16", "bf16", "f16x2", "bf16x2"],
)
MODES = ["rn", "rz", "rm", "rp"]
EDGES = [0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 3, np.inf, -np.inf, np.nan, -np.nan, 1e-40, -6e-8, 5e-324, 255.5]
EDGES += [65504, 65520, -32768.5, 2.0**31, -(2.0**31) - 256, 2.0**32, 2.0**63, -1e19, 2.0**64, 3.4e38, 1.7e308]
EDGES += [1 + 2**-8, 1 + 3 * 2**-11, 1 + 2**-24]


class Case(NamedTuple):
    name: str
    body: str  # LLVM IR from %a, %b, %c and %d to %r, all integers
    types: tuple[str, ...]  # of the result, then of the sources
    tolerance: tuple[float, ...] = ()


def size(type_: str) -> int:
    return 32 if type_.endswith("x2") else max(16, int(re.sub(r"\D", "", type_)))


@functools.cache
def values(type_: str, position: int) -> np.ndarray:
    if type_.endswith("x2"):
        half = values(type_[:-2], position).astype(np.uint32)
        return half | half[::-1] << 16
    bits, random = size(type_), noise(COUNT, position)
    pick = [np.arange(1024) % 32, np.arange(1024) // 32, random[:1024] % 32, random[:1024] % 32][position]
    if "f" in type_:
        edges, moderate = (
            encode(np.array(EDGES), type_),
            encode(uniform(2048, position) * 2.0 ** (random[:2048] % 8), type_),
        )
    else:
        top = 1 << bits - 1
        edges = [0, 1, 2, 3, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 255, 256, 257, -1, -2, -7, -128, -129]
        edges = np.array(
            [each % 2**64 for each in [*edges, top, top - 1, top + 1, 65520, 2**24 + 1, 2**53 + 1, 2**32]], "u8"
        )
        moderate = random[:2048] >> noise(2048, 9 + position) % np.uint64(64)
    return np.concatenate([edges[pick], moderate, random[3072:]]).astype(f"uint{bits}")


def ptx(text: str, *types: str, tolerance: tuple[float, ...] = ()) -> Case:
    """`text` is an opcode, or whole statements on $0, $1..., which may use the predicates p and q."""
    code = text if "$" in text else f"{text} {', '.join(f'${i}' for i in range(len(types)))};"
    letters = ",".join({16: "h", 32: "r", 64: "l"}[size(each)] for each in types)
    given = ", ".join(f"i{size(each)} %{name}" for each, name in zip(types[1:], "abcd"))
    body = (
        f'%r = call i{size(types[0])} asm sideeffect "{{ .reg .pred p, q; {code} }}", "=&{letters}"({given}) convergent'
    )
    return Case(text, body, types, tolerance)


def same(template: str, count: int, *choices, **keywords) -> list[Case]:
    """Every choice for the template's gaps, the last of which is the type of the result and of `count` sources."""
    choices = [each.split() if isinstance(each, str) else each for each in choices]
    return [ptx(template.format(*each), *[each[-1]] * (count + 1), **keywords) for each in product(*choices)]


def llvm(text: str, *types: str) -> Case:
    """Steps on %x, %y and %z that end in %w. T is the type of %x and R that of %w."""
    names = {
        "f16": "half",
        "bf16": "bfloat",
        "f32": "float",
        "f64": "double",
        "f16x2": "<2 x half>",
        "bf16x2": "<2 x bfloat>",
    }
    spelled = [names.get(each, f"i{each[1:]}") for each in types]
    steps = re.sub(r"\bR\b", spelled[0], re.sub(r"\bT\b", spelled[1], text)).split("; ")
    for each, name, to, type_ in zip(types[1:], "abc", "xyz", spelled[1:]):
        steps.insert(0, f"%{to} = {'trunc' if type_ == 'i8' else 'bitcast'} i{size(each)} %{name} to {type_}")
    steps.append(f"%r = {'zext' if spelled[0] == 'i8' else 'bitcast'} {spelled[0]} %w to i{size(types[0])}")
    return Case(f"{text} [{' '.join(types[:2])}]", "\n".join(steps), types)


def intrinsic(name: str, type_: str, count: int, extra: str = "") -> Case:
    suffix = f"v2{type_[:-2]}" if type_.endswith("x2") else type_ if "f" in type_ else f"i{type_[1:]}"
    given = ", ".join(f"T %{each}" for each in "xyz"[:count])
    return llvm(f"%w = call T @llvm.{name}.{suffix}({given}{extra})", *[type_] * (count + 1))._replace(
        name=f"{name}.{suffix}"
    )


def run(cases: list[Case], any_nan: bool = False):
    text, declarations = (
        "",
        {"declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()", "declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()"},
    )
    for i, case in enumerate(cases):
        text += f"define ptx_kernel void @k{i}({', '.join(f'ptr %p{j}' for j in range(len(case.types)))}) {{\n"
        text += "%t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()\n%block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()\n"
        text += "%first = mul i32 %block, 128\n%i = add i32 %first, %t\n"
        for j, (each, name) in enumerate(zip(case.types, "rabcd")):
            text += (
                f"%q{j} = getelementptr i{size(each)}, ptr %p{j}, i32 %i\n"
                + f"%{name} = load i{size(each)}, ptr %q{j}\n" * bool(j)
            )
        text += f"{case.body}\nstore i{size(case.types[0])} %r, ptr %q0\nret void\n}}\n"
        declarations |= {
            "declare " + re.sub(r" (%\w+|false)", "", each) for each in re.findall(r"call (.* @llvm.*)", case.body)
        }
    libcuda.start()
    module = libcuda.load(libcuda.to_ptx(text + "\n".join(sorted(declarations))))
    for i, case in enumerate(cases):
        result, sources = case.types[0], [arrays.upload(values(each, j)) for j, each in enumerate(case.types[1:])]
        out = arrays.empty(COUNT, f"uint{size(result)}")
        libcuda.launch(libcuda.function(module, f"k{i}"), COUNT // 128, 128, out, *sources)
        bits = out.download()
        if "f" in result and (case.tolerance or any_nan or result == "f64"):  # which NaN comes out is ptxas's choice
            bits = bits.view(np.uint16) if result.endswith("x2") else bits
            floats = decode(bits, result.removesuffix("x2"))
            bits[np.isnan(floats)] = np.iinfo(bits.dtype).max
        yield case.name, Close(floats[np.r_[64:96, 1024:1056]], *case.tolerance) if case.tolerance else bits


@group
def integer():
    cases = same("{}.{}", 2, "add sub mul.lo mul.hi div rem min max", INTEGERS) + same(
        "{}.{}", 3, "mad.lo mad.hi sad", INTEGERS
    )
    cases += same("{}.{}", 1, "abs neg", "s16 s32 s64") + same("{}.{}", 2, "add.sat sub.sat min.relu max.relu", "s32")
    cases += same("{}.{}", 2, "and or xor", "b16 b32 b64") + same("{}.{}", 1, "not cnot", "b16 b32 b64")
    cases += same("{}.{}", 2, "add min max", "s16x2 u16x2") + same("brev.{}", 1, "b32 b64")
    cases += same("{}.{}", 3, "prmt shf.l.wrap shf.l.clamp shf.r.wrap shf.r.clamp", "b32")
    cases += same("szext.clamp.{}", 2, "s32 u32") + same("bmsk.clamp.{}", 2, "b32")
    cases += same("sub.cc.{0} $0, $1, $2; addc.cc.{0} $0, $0, $3; subc.{0} $0, $0, $1;", 3, "u32")
    cases += same("lop3.{} $0, $1, $2, $3, 0xCA;", 3, "b32")
    for narrow, wide in zip(INTEGERS, INTEGERS[2:]):
        cases += [
            ptx(f"mul.wide.{narrow}", wide, narrow, narrow),
            ptx(f"mad.wide.{narrow}", wide, narrow, narrow, wide),
        ]
    cases += [ptx(f"{'shr' if t[0] != 'b' else 'shl'}.{t}", t, t, "u32") for t in [*INTEGERS, "b16", "b32", "b64"]]
    cases += [ptx(f"{name}.{t}", "u32", t) for name, t in product(["popc", "clz"], ["b32", "b64"])]
    cases += [ptx(f"{name}.{t}", "u32", t) for name, t in product(["bfind", "bfind.shiftamt"], INTEGERS[2:])]
    cases += [
        ptx(f"{{ .reg .b32 x, y; and.b32 x, $2, 255; and.b32 y, $3, 255; bfe.{t} $0, $1, x, y; }}", t, t, "u32", "u32")
        for t in INTEGERS[2:]
    ]
    cases += [
        ptx(
            f"{{ .reg .b32 x, y; and.b32 x, $3, 255; and.b32 y, $4, 255; bfi.{t} $0, $1, $2, x, y; }}",
            t,
            t,
            t,
            "u32",
            "u32",
        )
        for t in ("b32", "b64")
    ]
    cases += same("{0}.cc.{1} $0, $1, $2; {0}c.cc.{1} $0, $0, $3; {0}c.{1} $0, $0, $1;", 3, "add sub", "u32 u64")
    cases += same(
        "mad.lo.cc.{0} $0, $1, $2, $3; madc.hi.cc.{0} $0, $1, $2, $0; madc.lo.{0} $0, $1, $3, $0;", 3, "u32 s64"
    )
    yield from run(cases)


@group
def floating():
    cases = same("{}.{}.{}", 2, "add sub mul div", MODES, FLOATS) + same("{}.{}.{}", 1, "sqrt rcp", MODES, FLOATS)
    cases += same("fma.{}.{}", 3, MODES, FLOATS) + same("{}.{}", 2, "min max copysign", FLOATS)
    cases += same("{}.{}", 2, "add.rn.ftz mul.rn.ftz div.rn.ftz add.rn.sat min.ftz min.NaN max.NaN", "f32")
    cases += same("{}.{}", 2, "add.rn sub.rn mul.rn min max min.NaN max.NaN", HALVES) + same(
        "fma.{}.{}", 3, "rn rn.relu", HALVES
    )
    cases += same("{}.{}", 1, "abs neg", FLOATS + HALVES) + same("{}.{}", 2, "add.rn.ftz mul.rn.sat", "f16")
    cases += same("{}.approx{}.{}", 1, "rcp sqrt rsqrt ex2", ["", ".ftz"], "f32", tolerance=(5e-7, 1e-44))
    cases += same("div.{}.{}", 2, "approx full", "f32", tolerance=(5e-7, 1e-44))
    cases += same("lg2.approx.{}", 1, "f32", tolerance=(5e-7, 5e-7)) + same(
        "tanh.approx.{}", 1, "f32", tolerance=(3e-5, 1e-40)
    )
    cases += same("{}.approx.{}", 1, "sin cos", "f32", tolerance=(0, 2e-6))
    cases += same("{}.{}", 1, "rsqrt.approx", "f64", tolerance=(1e-14,)) + same(
        "{}.{}", 1, "rcp.approx.ftz", "f64", tolerance=(2e-6,)
    )
    cases += same("{}.{}", 1, "ex2.approx tanh.approx", "f16", tolerance=(2e-3, 1e-7))
    cases += same("{}.{}", 1, "ex2.approx.ftz tanh.approx", "bf16", tolerance=(1e-2, 1e-38))
    yield from run(cases)


@group
def conversions():
    floats, integers = ["f16", "bf16", *FLOATS], ["s8", "u8", *INTEGERS]
    forms = [(limit, to, t) for to, t in product(integers, integers) for limit in ("", ".sat") if to != t]
    holds = lambda to, t: to[0] + t[0] != "us" and int(to[1:]) - (to[0] == "s") >= int(t[1:]) - (t[0] == "s")  # noqa: E731
    forms = [each for each in forms if not (each[0] and holds(*each[1:]))]
    forms += [(f".{mode}i", to, t) for mode, t in product(MODES, floats) for to in [t, *integers[2 * (t == "bf16") :]]]
    forms += [(f".{mode}", to, t) for mode, to in product(MODES, floats) for t in INTEGERS]
    narrowing = [("f32", "f64"), ("f16", "f64"), ("bf16", "f64"), ("f16", "f32"), ("bf16", "f32")]
    forms += [(f".{mode}", *each) for mode, each in product(MODES, narrowing)] + [("", t, to) for to, t in narrowing]
    forms += [(mode, to, "f32") for mode, to in product([".rn.relu", ".rn.satfinite"], ["f16", "bf16"])]
    forms += [
        (".sat", "f32", "f32"),
        (".ftz", "f64", "f32"),
        (".rpi.ftz", "s32", "f32"),
        (".rna", "tf32", "f32"),
        (".rn", "tf32", "f32"),
    ]
    cases = [ptx(f"cvt{modifiers}.{to}.{t}", to, t) for modifiers, to, t in forms]
    yield from run(cases + [ptx(f"cvt.rn.{to}.f32", to, "f32", "f32") for to in HALVES[2:]])


@group
def predicates():
    ordered, result = ["eq", "ne", "lt", "le", "gt", "ge"], "selp.u32 $0, 1, 0, p;"
    tests = [
        *product(ordered, INTEGERS),
        *product([*ordered, *(f"{each}u" for each in ordered), "num", "nan"], FLOATS + HALVES[:2]),
    ]
    cases = [ptx(f"setp.{test}.{t} p, $1, $2; {result}", "u32", t, t) for test, t in tests]
    cases += [
        ptx(f"setp.lt.{t} p|q, $1, $2; {result} @q add.u32 $0, $0, 2;", "u32", t, t) for t in ["f32", *HALVES[2:]]
    ]
    cases += same("setp.gt.s32 q, $3, 7; setp.lo.{}.{} p, $1, $2, !q; " + result, 3, "and or xor", "u32")
    cases += same(
        "setp.gt.s32 q, $1, 7; setp.lt.s32 p, $1, $2; {}.pred p, p, q; not.pred p, p; selp.{} $0, $1, $2, p;",
        2,
        "and or xor",
        "b32",
    )
    classes = ["finite", "infinite", "number", "notanumber", "normal", "subnormal"]
    cases += [ptx(f"testp.{test}.{t} p, $1; {result}", "u32", t) for test, t in product(classes, FLOATS)]
    yield from run(
        cases + [ptx(f"set.lt.{to}.{t}", to, t, t) for to, t in [("u32", "f32"), ("f32", "s32"), ("f16x2", "f16x2")]]
    )


@group
def warps():
    cases = same("shfl.sync.{}.{} $0|p, $1, $2, 31, -1; @!p not.b32 $0, $0;", 2, "down bfly idx", "b32")
    cases += same("shfl.sync.{}.{} $0|p, $1, $2, 0, -1; @!p not.b32 $0, $0;", 2, "up", "b32")
    cases += same("shfl.sync.{0}.{2} $0, $1, $2, {1}, -1;", 2, "up down bfly idx", "0x181F 0x1000", "b32")
    cases += same("redux.sync.{}.{} $0, $1, -1;", 1, "add min max", "s32 u32") + same(
        "redux.sync.{}.{} $0, $1, -1;", 1, "and or xor", "b32"
    )
    test = "setp.gt.s32 p, $2, 7; "
    cases += same(test + "vote.sync.{}.pred q, p, -1; selp.{} $0, 1, 0, q;", 2, "all any uni", "u32")
    cases += same(
        test + "{{ .reg .b32 m; vote.sync.ballot.b32 m, p, -1; mov.b32 $0, m; @p redux.sync.add.{} $0, $1, m; }}",
        2,
        "u32",
    )
    cases += same(test + "bar.red.{}.pred q, 0, p; selp.{} $0, 1, 0, q;", 2, "and or", "u32") + same(
        test + "bar.red.popc.{} $0, 0, p;", 2, "u32"
    )
    cases += [ptx(f"match.any.sync.{t} $0, $1, -1;", "u32", t) for t in ("b32", "b64")] + same(
        "activemask.{} $0;", 0, "b32"
    )
    yield from run(
        cases
        + same("mov.{1} $0, %{0};", 0, "laneid lanemask_lt lanemask_le lanemask_ge lanemask_gt ntid.x nctaid.x", "u32")
    )


@group
def atomics():
    forms = [
        *product(["add"], ["u32", "s32", "u64", "f32", "f64"]),
        *product(["add.noftz"], HALVES),
        *product(["inc", "dec"], ["u32"]),
    ]
    forms += [*product(["min", "max"], INTEGERS[2:]), *product(["and", "or", "xor", "exch", "cas"], ["b32", "b64"])]
    cases = []
    for (name, t), space in product(forms, [".global", ""]):  # each thread works on its own element of the result
        n, extra = size(t), ", $4" * (name == "cas")
        letter = {16: "h", 32: "r", 64: "l"}[n]
        code = f"st.b{n} [$1], $2; atom{space}.{name}.{t} $0, [$1], $3{extra}; ld.volatile.b{n} $0, [$1];"
        body = f'%r = call i{n} asm sideeffect "{code}", "=&{letter},l,{letter},{letter},{letter},~{{memory}}"'
        cases.append(Case(f"atom{space}.{name}.{t}", f"{body}(ptr %q0, i{n} %a, i{n} %b, i{n} %c)", (t,) * 4))
    yield from run(cases)


@group
def from_llvm():
    cases, floats = [], HALVES + FLOATS
    for t in ["s8", "s16", "s32", "s64"]:
        steps = [f"%w = {name} T %x, %y" for name in ("add", "sub", "mul")] + [
            f"%w = {name} T %x, 7" for name in ("sdiv", "urem")
        ]
        steps += [f"%n = and T %y, {int(t[1:]) - 1}; %w = {name} T %x, %n" for name in ("shl", "lshr", "ashr")]
        steps += [
            f"%n = lshr T %y, 1; %m = or T %n, 1; %w = {name} T %x, %m" for name in ("sdiv", "udiv", "srem", "urem")
        ]
        steps += ["%n = lshr T %x, 3; %w = and T %n, 15", "%n = icmp ult T %x, %y; %w = sext i1 %n to T"]
        cases += [llvm(each, t, t, t) for each in steps] + [intrinsic(name, t, 3) for name in ("fshl", "fshr")]
        cases += [intrinsic(name, t, 2) for name in ("smin", "umax", "sadd.sat", "usub.sat")]
        cases += [intrinsic(name, t, 1) for name in ["ctpop", "bitreverse", "bswap"][: 2 + (t != "s8")]]
        cases += [intrinsic(name, t, 1, ", i1 false") for name in ("abs", "ctlz", "cttz")]
        for f in ["f16", "bf16", *FLOATS]:
            cases += [llvm(f"%w = {name} T %x to R", f, t) for name in ("sitofp", "uitofp")]
            cases.append(llvm(f"%w = call R @llvm.fptosi.sat.i{t[1:]}.{f}(T %x)", t, f))
    cases.append(
        llvm(
            "%n = sext T %x to i128; %m = zext T %y to i128; %o = mul i128 %n, %m; "
            "%u = add i128 %o, %m; %v = lshr i128 %u, 61; %w = trunc i128 %v to T",
            *["s64"] * 3,
        )
    )
    arms = dict(enumerate(["add", "sub", "mul", "and", "or", "xor"] * 2))  # enough for a jump table
    steps = ["%k = and T %z, 15", f"switch T %k, label %b0 [{' '.join(f'T {i}, label %b{i}' for i in arms)}]"]
    steps += [
        f"b{i}: %u{i} = {name} T %x, {i + 2}; %v{i} = udiv T %y, {i + 3}; %s{i} = {name} T %u{i}, %v{i}; br label %end"
        for i, name in arms.items()
    ]
    steps.append(f"end: %w = phi T {', '.join(f'[%s{i}, %b{i}]' for i in arms)}")
    cases.append(llvm("; ".join(steps), *["s32"] * 4)._replace(name="switch"))
    for t in floats:
        cases += [llvm(f"%w = {name} T %x, %y", t, t, t) for name in ("fadd", "fsub", "fmul", "fdiv")]
        cases += [
            llvm("%n = fmul T %x, %y; %w = fadd T %n, %z", t, t, t, t),
            llvm("%w = fneg T %x", t, t),
            intrinsic("fma", t, 3),
        ]
        cases += [
            intrinsic(name, t, 1) for name in ["sqrt", "fabs", "floor", "ceil", "trunc", "rint", "round", "roundeven"]
        ]
        cases += [intrinsic(name, t, 2) for name in ["minnum", "maxnum", "minimum", "maximum", "copysign"]]
    for to, t in [("f16", "f32"), ("bf16", "f32"), ("f16", "f64"), ("bf16", "f64"), ("f32", "f64")]:
        cases += [llvm("%w = fptrunc T %x to R", to, t), llvm("%w = fpext T %x to R", t, to)]
    yield from run(cases, any_nan=True)
