// What sorting and merging share: a tile of keys in shared memory, and a thread's hand of EACH of them.
//
// EACH is odd, so neighbouring threads use different banks. Ties keep their order, which leaves the padding behind
// every real key. Choices are `select`s, since Slang makes a branch of each `?:`.

static const int SLOTS = WORKGROUP * EACH;

groupshared keys_t tile[SLOTS + 1]; // A merge looks one key ahead.
#if PLACED
groupshared int places[SLOTS];
#endif

// Drivers drop the places where nothing reads them.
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

    // Takes its share of the merging of two sorted parts of the tile, which starts after so many keys.
    [mutating] void merge(int start, int middle, int end, int before)
    {
        // How many of those are from the first part.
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
