// The sequential part of non-maximum suppression: a box is kept unless a better one that is kept suppresses it.
//
// Boxes are numbered from the best down. Bit b of rivals[w, i] says that box 32 w + b would suppress box i; words past
// the one that holds i itself are unspecified. One workgroup takes the boxes a tile at a time, a thread for each.

static const int WORDS = WORKGROUP / 32;

groupshared uint survivors[MOST_BOXES / 32];
groupshared uint undecided[WORDS]; // Among this tile's. It is all zero between tiles.

// Whether a survivor of an earlier tile suppresses a box. A tile's loads are all in flight together.
bool is_beaten_before(int box, int first_word)
{
    uint beaten = 0u;
    for (int word = 0; word < first_word; word += WORDS)
    {
        [ForceUnroll] for (int k = 0; k < WORDS; k++)
            beaten |= uint(rivals[word + k, box]) & survivors[word + k];
    }
    return beaten != 0u;
}

// Each round decides every box whose rivals are decided, which the best undecided one's always are. So there are as
// many rounds as the longest chain of overlaps has boxes, and that is seldom more than a few.
void decide_tile(int box, int first_word, bool waiting)
{
    int own_word = local_id / 32;
    uint own_bit = 1u << (local_id % 32), mine[WORDS];
    [ForceUnroll] for (int k = 0; k < WORDS; k++)
        mine[k] = select(k <= own_word, uint(rivals[first_word + k, box]), 0u);

    if (local_id < WORDS) survivors[first_word + local_id] = 0u;
    GroupMemoryBarrierWithGroupSync();
    if (waiting) InterlockedOr(undecided[own_word], own_bit);

    while (true)
    {
        GroupMemoryBarrierWithGroupSync();
        uint left = 0u, beaten = 0u, blocked = 0u;
        [ForceUnroll] for (int k = 0; k < WORDS; k++)
        {
            left |= undecided[k];
            blocked |= mine[k] & undecided[k];
            beaten |= mine[k] & survivors[first_word + k];
        }
        if (left == 0u) break; // All threads have read the same.
        GroupMemoryBarrierWithGroupSync();
        if (waiting && (beaten != 0u || blocked == 0u))
        {
            waiting = false;
            InterlockedAnd(undecided[own_word], ~own_bit);
            if (beaten == 0u) InterlockedOr(survivors[first_word + own_word], own_bit);
        }
    }
}

void sweep()
{
    int count = min(ranking.numel, MOST_BOXES), found = 0;
    if (local_id < WORDS) undecided[local_id] = 0u;

    for (int first = 0; first < count; first += WORKGROUP)
    {
        int box = first + local_id, first_word = first / 32;
        bool is_beaten = is_beaten_before(box, first_word);
        decide_tile(box, first_word, box < count && !is_beaten);

        int place = found;
        uint own_bit = 1u << (local_id % 32);
        [ForceUnroll] for (int k = 0; k < WORDS; k++)
        {
            uint word = survivors[first_word + k];
            uint better = select(k < local_id / 32, ~0u, select(k == local_id / 32, own_bit - 1u, 0u));
            place += int(countbits(word & better));
            found += int(countbits(word));
        }
        if ((survivors[box / 32] & own_bit) != 0u) kept[place] = ranking[box];
    }
    if (local_id == 0) total[0] = found;
}
