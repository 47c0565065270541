// Merges the sorted runs of RUN in each row of `keys` in pairs. The first KEPT of a pair go to `sorted`, and their
// `origins` to `order`.
//
// A workgroup makes one tile of the result. It finds which stretch of each run goes there, and merges those.

#include "hands.slang"

static const int PAIRS = (LENGTH + 2 * RUN - 1) / (2 * RUN); // In a row.
static const int TILES = (KEPT + SLOTS - 1) / SLOTS;         // Of a pair.

groupshared int taken[2]; // From the first run: before the tile, and by its end.

// Searches for both ends at once. Each round narrows a search by PROBES, so few of them wait for memory.
void find_ends(int row, int start, int middle, int end, int2 before)
{
    int side = local_id % 2, probe = local_id / 2;
    int count = select(side == 0, before.x, before.y);
    int low = max(count - (end - middle), 0), high = min(count, middle - start);
    if (probe == 0) taken[side] = low;
    for (int stride = FIRST_STRIDE; stride > 0; stride /= PROBES)
    {
        GroupMemoryBarrierWithGroupSync();
        int guess = taken[side] + (probe + 1) * stride;
        GroupMemoryBarrierWithGroupSync();
        if (and(probe < PROBES, guess <= high))
        {
            if (keys[row, start + guess - 1] <= keys[row, middle + count - guess]) InterlockedMax(taken[side], guess);
        }
    }
    GroupMemoryBarrierWithGroupSync();
}

void merge_pairs()
{
    int row = group_id / (PAIRS * TILES), pair = group_id / TILES % PAIRS, before = group_id % TILES * SLOTS;
    int start = pair * 2 * RUN, middle = start + min(RUN, LENGTH - start), end = middle + min(RUN, LENGTH - middle);
    int count = min(min(end - start, KEPT) - before, SLOTS);
    if (count <= 0) return;

    find_ends(row, start, middle, end, int2(before, before + count));
    int skipped = taken[0], firsts = taken[1] - skipped;
    [ForceUnroll] for (int k = 0; k < EACH; k++)
    {
        int slot = k * WORKGROUP + local_id;
        int position = min(select(slot < firsts, start + skipped, middle + before - skipped - firsts) + slot, end - 1);
        tile[slot] = select(slot < count, keys[row, position], GREATEST);
#if PLACED
        places[slot] = origins[row, position];
#endif
    }
    GroupMemoryBarrierWithGroupSync();

    Hand hand;
    hand.merge(0, firsts, SLOTS, local_id * EACH);
    hand.put_down();
    for (int slot = local_id; slot < count; slot += WORKGROUP)
    {
        sorted[row, pair * KEPT + before + slot] = tile[slot];
#if PLACED
        order[row, pair * KEPT + before + slot] = places[slot];
#endif
    }
}
