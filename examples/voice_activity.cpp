// Silero VAD over a WAV file of 16-bit mono samples at 16 kHz, with no Python at run time.
//
//   opscript build silero_vad.jit -i 'Float(1, 512)' -i =16000 --namespace vad
//   c++ -I. voice_activity.cpp -L. -lvad -Wl,-rpath,. -o voice_activity && ./voice_activity speech.wav

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <memory>

#include "vad.h"

constexpr int RATE = 16000, FRAME = 512;

// Reads up to the samples. Returns how many there are, or -1 for a file of another kind.
static int64_t find_samples(std::istream &file) {
    struct { char name[4]; uint32_t size; } chunk;
    struct { uint16_t encoding, channels; uint32_t rate, bytes_a_second; uint16_t frame_bytes, bits; } format = {};
    file.ignore(12);
    while (file.read(reinterpret_cast<char *>(&chunk), sizeof chunk)) {
        if (!std::memcmp(chunk.name, "data", 4))
            return format.channels == 1 && format.rate == RATE && format.bits == 16 ? int64_t{chunk.size / 2} : -1;
        auto next = file.tellg() + std::streamoff{chunk.size + chunk.size % 2};
        if (!std::memcmp(chunk.name, "fmt ", 4)) file.read(reinterpret_cast<char *>(&format), sizeof format);
        file.seekg(next);
    }
    return -1;
}

int main(int count, char **words) {
    std::ifstream file(count == 2 ? words[1] : "", std::ios::binary);
    int64_t total = find_samples(file);
    if (total < 0) return std::fputs("usage: voice_activity FILE.wav, of 16-bit mono samples at 16 kHz\n", stderr), 2;

    std::unique_ptr<vad_state, decltype(&vad_state_free)> state(vad_state_new(), vad_state_free);
    int16_t samples[FRAME];
    float frame[FRAME];
    int64_t shape[] = {1, FRAME};
    DLTensor input = {frame, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, nullptr, 0};
    for (int64_t at = 0; at + FRAME <= total && file.read(reinterpret_cast<char *>(samples), sizeof samples); at += FRAME) {
        for (int i = 0; i < FRAME; i++) frame[i] = samples[i] / 32768.0f;
        std::unique_ptr<opscript_call, decltype(&opscript_call_free)> call(opscript_call_new(), opscript_call_free);
        const DLTensor *speech;
        if (!call || vad_forward(call.get(), state.get(), &input, &speech))
            return std::fprintf(stderr, "%s\n", call ? call->message : "there is not enough memory"), 1;
        std::printf("speech at %d ms: %.3f\n", int(1000 * at / RATE), *static_cast<const float *>(speech->data));
    }
}
