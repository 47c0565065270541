// A recurrent layer. One workgroup takes a sequence through COUNT steps from FIRST, with its state in shared memory.
// The next dispatch goes on from the state that this one carries over.
//
// At each step LANES units are worked on side by side, and SPLITS threads share each one's product with the last
// hidden state. The generator supplies weights, next_state, and the functions that load and store the state.

static const int SPLITS = INVOCATIONS / LANES;

groupshared float hidden[2][UNITS]; // This step's is read by all, while the next one's is written.
groupshared float memory[UNITS];
groupshared float4 partial[INVOCATIONS];

[shader("compute")] [numthreads(INVOCATIONS, 1, 1)]
void main(uint3 id: SV_GroupID, uint3 local: SV_GroupThreadID)
{
    int sequence = group_index(id), thread = int(local.x);
    if (sequence >= GROUPS) return;
    int lane = thread % LANES, split = thread / LANES;

    for (int unit = thread; unit < UNITS; unit += INVOCATIONS)
    {
        float2 state;
        if (FIRST == 0) state = first_state(sequence, unit);
        else state = carried_state(sequence, unit);
        hidden[FIRST & 1][unit] = state.x;
        memory[unit] = state.y;
    }
    GroupMemoryBarrierWithGroupSync();

    for (int time = FIRST; time < FIRST + COUNT; time++)
    {
        int now = time & 1;
        for (int first = 0; first < UNITS; first += LANES)
        {
            int unit = min(first + lane, UNITS - 1);
            float4 sums = 0.0;
            for (int k = split; k < UNITS; k += SPLITS)
                sums = mad(weights(sequence, unit, k), float4(hidden[now][k]), sums);
            partial[thread] = sums;
            GroupMemoryBarrierWithGroupSync();

            if (split == 0 && first + lane < UNITS)
            {
                [unroll] for (int other = 1; other < SPLITS; other++)
                    sums += partial[other * LANES + lane];
                float2 state =
                    next_state(sequence, time, unit, sums.x, sums.y, sums.z, sums.w, hidden[now][unit], memory[unit]);
                hidden[1 - now][unit] = state.x;
                memory[unit] = state.y;
                store_state(sequence, time, unit, state.x, state.y);
            }
            GroupMemoryBarrierWithGroupSync();
        }
    }

    for (int unit = thread; unit < UNITS; unit += INVOCATIONS)
        carry_state(sequence, unit, hidden[(FIRST + COUNT) & 1][unit], memory[unit]);
    report_overflows();
}
