// Sorts each row of `keys` into runs of RUN, of which the first KEPT go to `sorted`, and their positions to `order`.
//
// A team of threads takes a run. Each thread sorts EACH keys in its registers, and then the team merges pairs of sorted
// parts in shared memory until one is left.

#include "hands.slang"

static const int SPAN = TEAM * EACH;
static const int RUNS = (LENGTH + RUN - 1) / RUN; // In a row.

// Which key a slot of the tile starts with.
struct Slot
{
    int row, run, within;

    __init(int slot)
    {
        int number = group_id * (WORKGROUP / TEAM) + slot / SPAN;
        row = number / RUNS;
        run = number % RUNS;
        within = slot % SPAN;
    }

    property int position { get { return run * RUN + within; } }
    property bool is_real { get { return and(row < keys.size(0), and(within < RUN, position < LENGTH)); } }
};

void sort_runs()
{
    [ForceUnroll] for (int k = 0; k < EACH; k++)
    {
        Slot slot = Slot(k * WORKGROUP + local_id);
        keys_t key = keys[min(slot.row, keys.size(0) - 1), min(slot.position, LENGTH - 1)];
        tile[k * WORKGROUP + local_id] = select(slot.is_real, key, GREATEST);
    }
    GroupMemoryBarrierWithGroupSync();

    Hand hand;
    int position = Slot(local_id * EACH).position;
    [ForceUnroll] for (int k = 0; k < EACH; k++)
    {
        hand.key[k] = tile[local_id * EACH + k];
        hand.place[k] = position + k;
    }
    hand.sort();
    hand.put_down();
    int lane = local_id % TEAM, base = (local_id - lane) * EACH;
    for (int threads = 1; threads < TEAM; threads *= 2) // So many have sorted each part.
    {
        int leader = lane & -(2 * threads);
        int middle = min(leader + threads, TEAM), end = min(leader + 2 * threads, TEAM);
        hand.merge(base + leader * EACH, base + middle * EACH, base + end * EACH, (lane - leader) * EACH);
        hand.put_down();
    }

    for (int number = local_id; number < SLOTS; number += WORKGROUP)
    {
        Slot slot = Slot(number);
        if (or(!slot.is_real, slot.within >= KEPT)) continue;
        sorted[slot.row, slot.run * KEPT + slot.within] = tile[number];
#if PLACED
        order[slot.row, slot.run * KEPT + slot.within] = places[number];
#endif
    }
}
