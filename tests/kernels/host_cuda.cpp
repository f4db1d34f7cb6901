// Runs the unmodified prune.cu on a CPU, with one fiber per CUDA thread.
//
// Fibers run in forward or reverse order, each up to its next barrier, so a missing one gives a wrong result.
// Blocks run sequentially, so memory ordering between blocks is not tested.
#include <ucontext.h>

#include <utility>
#include <vector>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

static struct { unsigned x; } threadIdx, blockIdx, blockDim;
static ucontext_t scheduler, fibers[1024];
static unsigned running_count;
static unsigned event_count;  // barrier arrivals and thread exits; constant in a deadlock

struct Barrier {
    unsigned waiting_count, generation;

    void wait(unsigned thread_count) {
        const unsigned entry_generation = generation;
        ++event_count;
        if (++waiting_count == thread_count) waiting_count = 0, ++generation;
        // The last thread also yields, so that all threads resume in the scheduler's order.
        do swapcontext(&fibers[threadIdx.x], &scheduler);
        while (generation == entry_generation);
    }
};
static Barrier block_barrier, warp_barriers[32];

static void __syncthreads() { block_barrier.wait(blockDim.x); }
static void __threadfence() {}
static unsigned atomicExch(unsigned* address, unsigned value) { return std::exchange(*address, value); }

// A block signals completion with atomicInc. On a GPU, the last block could miss any later atomicAdd.
static bool has_arrived, has_late_add;

static unsigned atomicInc(unsigned* address, unsigned limit) {
    has_arrived = true;
    return std::exchange(*address, *address >= limit ? 0 : *address + 1);
}

static unsigned atomicAdd(unsigned* address, unsigned value) {
    has_late_add |= has_arrived;
    return std::exchange(*address, *address + value);
}

static unsigned __shfl_up_sync(unsigned, unsigned value, unsigned distance) {
    static unsigned lane_values[1024];
    const unsigned thread = threadIdx.x;
    lane_values[thread] = value;
    warp_barriers[thread / 32].wait(32);
    if (thread % 32 >= distance) value = lane_values[thread - distance];
    warp_barriers[thread / 32].wait(32);
    return value;
}

#include KERNEL_SOURCE

static void (*current_kernel)(KernelParams);
static KernelParams current_params;
static std::vector<bool> is_finished;

static void run_thread() {
    current_kernel(current_params);
    is_finished[threadIdx.x] = true;
    --running_count, ++event_count;
}

// Returns false on a deadlock, or if a block calls atomicAdd after atomicInc.
extern "C" bool launch(void (*kernel)(KernelParams), unsigned block_count, unsigned thread_count,
                       const KernelParams* params, bool reverse) {
    constexpr size_t STACK_BYTES = 32 << 10;
    static std::vector<char> stacks(1024 * STACK_BYTES);
    current_kernel = kernel, current_params = *params, blockDim.x = thread_count;
    for (unsigned block = 0; block < block_count; ++block) {
        blockIdx.x = reverse ? block_count - 1 - block : block;
        block_barrier = {}, has_arrived = has_late_add = false;
        for (Barrier& barrier : warp_barriers) barrier = {};
        is_finished.assign(thread_count, false);
        for (unsigned thread = 0; thread < thread_count; ++thread) {
            getcontext(&fibers[thread]);
            fibers[thread].uc_stack = {&stacks[thread * STACK_BYTES], 0, STACK_BYTES};
            fibers[thread].uc_link = &scheduler;
            makecontext(&fibers[thread], run_thread, 0);
        }
        for (running_count = thread_count; running_count;) {
            const unsigned previous_event_count = event_count;
            for (unsigned step = 0; step < thread_count; ++step) {
                threadIdx.x = reverse ? thread_count - 1 - step : step;
                if (!is_finished[threadIdx.x]) swapcontext(&scheduler, &fibers[threadIdx.x]);
            }
            if (event_count == previous_event_count || has_late_add) return false;
        }
    }
    return true;
}

extern "C" const unsigned kernel_params_bytes = sizeof(KernelParams), row_state_bytes = sizeof(RowState);
