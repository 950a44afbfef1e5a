// Runs one kernel, which ptx.py has turned into C. The instructions here follow NVIDIA's PTX manual.
//
// A thread runs until it must wait for others: at a barrier, or at an instruction of its whole warp. Blocks, warps and
// lanes take their turns in shuffled orders, so that a kernel that lacks a barrier goes wrong.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { DONE = -1, ILLEGAL = -700, MISALIGNED = -716, DIVERGED = -719 };
enum { AT_WARP = 1 }; // the lowest bit of a thread's place says whom it waits for

struct Block {
    uint32_t ntid[3], ctaid[3];
    const char *parameters;
    const uint64_t (*ranges)[2]; // of global memory, in order
    int range_count, latest_range;
    char *shared;
    uint32_t sent[32][6], received[32][6]; // each lane's operands of a warp's instruction
};

static inline float to_f32(uint32_t x) { float y; memcpy(&y, &x, 4); return y; }
static inline uint32_t of_f32(float x) { uint32_t y; memcpy(&y, &x, 4); return y; }
static inline float of_half(uint16_t x) { _Float16 y; memcpy(&y, &x, 2); return y; }
static inline uint16_t to_half(float x) { _Float16 y = x; uint16_t z; memcpy(&z, &y, 2); return z; }

static inline float multiply_towards_zero(float a, float b) {
    float near = a * b;
    return fabs((double)near) > fabs((double)a * b) ? nextafterf(near, 0) : near;
}

static inline int32_t dp4a(uint32_t a, uint32_t b, int32_t c) {
    return c + (int8_t)a * (int8_t)b + (int8_t)(a >> 8) * (int8_t)(b >> 8) + (int8_t)(a >> 16) * (int8_t)(b >> 16)
        + (int8_t)(a >> 24) * (int8_t)(b >> 24);
}

// A selector's top bit spreads the sign of the byte that it names.
static inline uint32_t prmt(uint32_t a, uint32_t b, uint32_t c) {
    uint64_t both = (uint64_t)b << 32 | a;
    uint32_t out = 0;
    for (int i = 0; i < 4; i++) {
        uint32_t selector = c >> 4 * i & 15, byte = both >> 8 * (selector & 7) & 255;
        out |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
    }
    return out;
}

// Element i of a lane's result of mma.m16n8k16 or m16n8k32, without C. Each lane has sent its registers of A, then of B.
static int32_t mma(struct Block *block, int lane, int i, int k) {
    int row = lane / 4 + (i < 2 ? 0 : 8), column = lane % 4 * 2 + i % 2, a_registers = k / 8, sum = 0;
    for (int inner = 0; inner < k; inner += 4) {
        uint32_t a = block->received[row % 8 * 4 + inner % 16 / 4][row / 8 + inner / 16 * 2];
        uint32_t b = block->received[column * 4 + inner % 16 / 4][a_registers + inner / 16];
        sum = dp4a(a, b, sum);
    }
    return sum;
}

static int find_range(struct Block *block, uint64_t at, int size) {
    int low = 0, high = block->range_count - 1;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (block->ranges[middle][0] <= at) low = middle; else high = middle - 1;
    }
    block->latest_range = low;
    return block->ranges[low][0] <= at && at + size <= block->ranges[low][1];
}

static int check_global(struct Block *block, uint64_t at, int size) {
    const uint64_t *range = block->ranges[block->latest_range];
    if (at & size - 1) return MISALIGNED;
    return range[0] <= at && at + size <= range[1] || find_range(block, at, size) ? 0 : ILLEGAL;
}

// Shared array n starts at the address n << 20, so that a stray index hits no other.
static inline int check_shared(const uint32_t (*arrays)[2], int count, uint64_t at, int size) {
    if (at & size - 1) return MISALIGNED;
    return at >> 20 < count && (at & 0xFFFFF) + size <= arrays[at >> 20][1] ? 0 : ILLEGAL;
}

// It defines struct Thread, SHARED_BYTES and run, which takes a thread from one place to the next.
// THE KERNEL

static void shuffle(uint32_t *values, uint64_t count, unsigned *seed) {
    for (uint64_t i = 0; i < count; i++) {
        uint64_t other = rand_r(seed) % (i + 1);
        values[i] = values[other];
        values[other] = i;
    }
}

// Returns where the warp's threads wait for the block, or DONE, or an error.
static int run_warp(struct Block *block, struct Thread *threads, int first, int place, unsigned *seed) {
    int lanes = block->ntid[0] - first < 32 ? block->ntid[0] - first : 32;
    do {
        int start = rand_r(seed), step = rand_r(seed) | 1, reached = DONE, waiting = 0;
        for (int turn = 0; turn < 32; turn++) {
            int lane = start + turn * step & 31;
            if (lane >= lanes) continue;
            int next = run(threads + first + lane, place, first + lane, block);
            if (next < DONE) return next;
            if (next == DONE) continue;
            if (waiting++ && next != reached) return DIVERGED;
            reached = next;
        }
        if (waiting && waiting < (reached & AT_WARP ? 32 : lanes)) return DIVERGED;
        memcpy(block->received, block->sent, sizeof block->sent);
        place = reached;
    } while (place != DONE && place & AT_WARP);
    return place;
}

static int run_block(struct Block *block, struct Thread *threads, unsigned *seed) {
    uint32_t warps = (block->ntid[0] + 31) / 32, order[32] = {0};
    memset(block->shared, 255, SHARED_BYTES);
    for (int place = 0; place != DONE;) {
        int reached = DONE;
        shuffle(order, warps, seed);
        for (uint32_t turn = 0; turn < warps; turn++) {
            int next = run_warp(block, threads, 32 * order[turn], place, seed);
            if (next < DONE) return -next;
            if (turn && next != reached) return -DIVERGED;
            reached = next;
        }
        place = reached;
    }
    return 0;
}

// Each parameter takes 8 bytes. Returns 0, or the driver's code for the fault.
int launch(uint32_t *grid, uint32_t count, char *parameters, uint64_t (*ranges)[2], int range_count, unsigned seed) {
    _Alignas(16) char shared[SHARED_BYTES + 1];
    struct Block block = {{count, 1, 1}, {0}, parameters, ranges, range_count, 0, shared};
    uint64_t blocks = (uint64_t)grid[0] * grid[1] * grid[2];
    struct Thread *threads = malloc(count * sizeof *threads);
    uint32_t *order = calloc(blocks, sizeof *order);
    int code = 0;
    shuffle(order, blocks, &seed);
    for (uint64_t turn = 0; turn < blocks && !code; turn++) {
        block.ctaid[0] = order[turn] % grid[0];
        block.ctaid[1] = order[turn] / grid[0] % grid[1];
        block.ctaid[2] = order[turn] / grid[0] / grid[1];
        code = run_block(&block, threads, &seed);
    }
    free(threads);
    free(order);
    return code;
}
