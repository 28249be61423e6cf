// Detects data races: conflicting accesses that no barrier orders, whichever executed first.
#include <algorithm>
#include <cstdint>
#include <vector>

enum Access { READ, WRITE, ATOMIC_READ, ATOMIC_WRITE, ACCESS_KINDS };
constexpr const char* ACCESS_NAMES[] = {"read", "write", "volatile read", "atomic write"};
constexpr bool CONFLICTS[ACCESS_KINDS][ACCESS_KINDS] = {
    {0, 1, 0, 1}, {1, 1, 1, 1}, {0, 1, 0, 0}, {1, 1, 0, 0}};

constexpr unsigned WARP_SIZE = 32, MAX_THREADS = 1024;
enum Scope { THREAD, WARP, BLOCK, GRID };

// Summarizes all accesses of one kind: the latest, and the smallest scope that contains them all.
struct Stamp {
    uint32_t thread;     // block * MAX_THREADS + thread in block
    uint32_t time : 30;  // 0: never
    uint32_t scope : 2;
};

// The logical clock of the running thread. Time advances at each barrier.
struct ThreadClock {
    uint32_t thread, time, warp_barrier_time, block_barrier_time;

    unsigned get_common_scope(Stamp stamp) const {
        uint32_t distance = thread ^ stamp.thread;
        unsigned scope = (distance > 0) + (distance >= WARP_SIZE) + (distance >= MAX_THREADS);
        return std::max<unsigned>(scope, stamp.scope);
    }

    bool happens_after(Stamp stamp) const {
        if (stamp.time == 0) return true;
        unsigned scope = get_common_scope(stamp);
        return scope == THREAD || (scope == WARP && stamp.time < warp_barrier_time) ||
               (scope <= BLOCK && stamp.time < block_barrier_time);
    }
};

struct Race { Access access; const Stamp* stamp; };

// The history of one allocation during one launch, or of shared memory during one block.
class ShadowMemory {
public:
    Race record(size_t capacity, size_t offset, size_t size, Access access, ThreadClock now) {
        refine_granules(capacity, __builtin_ctzl(offset | size));
        for (size_t i = offset >> granule_bits; i < (offset + size) >> granule_bits; ++i) {
            Stamp* stamps = granules[i].stamps;
            for (Access earlier : {WRITE, ATOMIC_WRITE, READ, ATOMIC_READ})
                if (CONFLICTS[access][earlier] && !now.happens_after(stamps[earlier]))
                    return {earlier, &stamps[earlier]};
            Stamp& last = stamps[access];
            last = {now.thread, now.time, now.happens_after(last) ? 0 : now.get_common_scope(last)};
        }
        return {};
    }

private:
    struct Granule { Stamp stamps[ACCESS_KINDS]; };
    std::vector<Granule> granules;
    int granule_bits = 0;

    // A granule is as wide as the narrowest access so far: as exact as one per byte, and cheaper.
    void refine_granules(size_t capacity, int shift) {
        if (!granules.empty() && shift >= granule_bits) return;
        std::vector<Granule> finer((capacity >> shift) + 1);
        if (!granules.empty())
            for (size_t i = 0; i < finer.size(); ++i)
                finer[i] = granules[i >> (granule_bits - shift)];
        granules.swap(finer);
        granule_bits = shift;
    }
};
