// Sorts each row of `keys` into runs of RUN, of which the first KEPT go to `sorted`, and their positions to `order`.
//
// A team of threads takes a run. Each thread sorts EACH keys in its registers, and then the team merges pairs of sorted
// parts in shared memory until one is left. EACH is odd, so neighbouring threads use different banks. Ties keep their
// order, which leaves the padding behind every real key. Choices are `select`s, since Slang makes a branch of each `?:`.

static const int SPAN = TEAM * EACH, SLOTS = WORKGROUP * EACH;
static const int RUNS = (LENGTH + RUN - 1) / RUN; // In a row.

groupshared keys_t tile[SLOTS + 1]; // A merge looks one key ahead.
#if PLACED
groupshared int places[SLOTS];
#endif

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

// A thread's keys. Drivers drop the places where nothing reads them.
struct Hand
{
    keys_t key[EACH];
    int place[EACH];

    [mutating] void sort()
    {
        // Odd and even neighbours take turns.
        [ForceUnroll] for (int turn = 0; turn < EACH * (EACH / 2); turn++)
        {
            int k = 2 * turn % (EACH - 1) + turn / (EACH / 2) % 2;
            keys_t first = key[k], second = key[k + 1];
            int first_place = place[k], second_place = place[k + 1];
            bool swaps = second < first;
            key[k] = select(swaps, second, first);
            key[k + 1] = select(swaps, first, second);
            place[k] = select(swaps, second_place, first_place);
            place[k + 1] = select(swaps, first_place, second_place);
        }
    }

    // Takes its share of the merging of two parts, each of which so many threads have sorted.
    [mutating] void merge(int threads)
    {
        int lane = local_id % TEAM, base = (local_id - lane) * EACH, leader = lane & -(2 * threads);
        int start = base + leader * EACH, before = (lane - leader) * EACH;
        int middle = base + min(leader + threads, TEAM) * EACH, end = base + min(leader + 2 * threads, TEAM) * EACH;

        // How many of the keys that go before this thread's are from the first part.
        int low = max(before - (end - middle), 0), high = min(before, middle - start);
        while (low < high)
        {
            int guess = (low + high) >> 1;
            bool more = tile[start + guess] <= tile[middle + before - 1 - guess];
            low = select(more, guess + 1, low);
            high = select(more, high, guess);
        }

        int a = start + low, b = middle + before - low;
        keys_t first = tile[a], second = tile[b];
        [ForceUnroll] for (int k = 0; k < EACH; k++)
        {
            bool takes_first = or(b >= end, and(a < middle, first <= second));
            int taken = select(takes_first, a, b);
            key[k] = select(takes_first, first, second);
#if PLACED
            place[k] = places[taken];
#endif
            keys_t next = tile[taken + 1];
            a += int(takes_first);
            b += int(!takes_first);
            first = select(takes_first, next, first);
            second = select(takes_first, second, next);
        }
    }

    void put_down()
    {
        GroupMemoryBarrierWithGroupSync();
        [ForceUnroll] for (int k = 0; k < EACH; k++)
        {
            tile[local_id * EACH + k] = key[k];
#if PLACED
            places[local_id * EACH + k] = place[k];
#endif
        }
        GroupMemoryBarrierWithGroupSync();
    }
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
    for (int threads = 1; threads < TEAM; threads *= 2)
    {
        hand.merge(threads);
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
