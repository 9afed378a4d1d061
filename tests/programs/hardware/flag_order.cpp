// A kernel polls a flag that nothing distinguishes from its payload. The simulated GPU cannot be paused for that.
#include "cases/host_memory.h"

#include <algorithm>

HOST_MEMORY_CASE(flag_inside_its_payload) {
    constexpr uint32_t message_count = 20, flag_index = 100;
    const uint32_t word_count = std::min(count, 32u << 10);
    Buffer<> words(kind, count), answer(kind, 2);
    Mailbox request = {words + flag_index, words + word_count - flag_index}, reply = {answer, answer + 1};
    LAUNCH(echo_messages, SINGLE_THREAD, 0, request, reply, 1, message_count);
    for (uint32_t sequence = 1; sequence <= message_count; sequence++) {
        std::fill(words + 0, words + flag_index, sequence);
        std::fill(words + flag_index + 1, words + word_count, sequence);
        set_flag(request.sequence, sequence);
        wait_for_flag(reply.sequence, sequence);
        EXPECT_EQ(*reply.payload, sequence + 1);
    }
    OK(cudaDeviceSynchronize());
}
