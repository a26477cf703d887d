#include "programs.h"

static void puts_and_gets(void)
{
    const int sizes[] = {1, 8, 4097, 70000, 2 << 20};
    enum { ROOM = (2 << 20) + 8 };
    char *window = calloc(1, ROOM), *back = malloc(ROOM);
    MPI_Win win;
    MPI_Win_create(window, ROOM, 1, MPI_INFO_NULL, WORLD, &win);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        int len = sizes[i];
        char *out = patterned(len, rank + i);
        MPI_Win_fence(0, win);
        MPI_Put(out, len, MPI_BYTE, right, 3, len, MPI_BYTE, win);
        MPI_Win_fence(0, win);
        VERIFY(window + 3, len, left + i);
        MPI_Get(back, len, MPI_BYTE, right, 3, len, MPI_BYTE, win);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
        VERIFY(back, len, rank + i);
        free(out);
    }
    MPI_Win_free(&win);
    free(window), free(back);
}

/* With `promise`, the window says which operations it will see, so MPICH uses the provider's. */
static void counters(int promise)
{
    enum { ROUNDS = 50, TICKETS = 0, SUM, SWAPPED, UNDER_LOCK, SLOTS };
    long *slots = calloc(SLOTS, sizeof *slots), one = 1, drawn = 0, total;
    MPI_Info info;
    MPI_Win win;
    MPI_Info_create(&info);
    if (promise) {
        MPI_Info_set(info, "which_accumulate_ops", "sum,no_op,cswap");
        MPI_Info_set(info, "accumulate_noncontig_dtype", "false");
        MPI_Info_set(info, "accumulate_max_bytes", "8");
        MPI_Info_set(info, "disable_shm_accumulate", "true");
        MPI_Info_set(info, "acc_single_intrinsic", "true");
    }
    MPI_Win_create(slots, SLOTS * sizeof *slots, sizeof *slots, info, WORLD, &win);
    MPI_Win_lock_all(0, win);
    for (long i = 0, seen = 0; i < ROUNDS; i++) {
        long ticket, expected;
        MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, TICKETS, MPI_SUM, win);
        MPI_Accumulate(&one, 1, MPI_LONG, 0, SUM, 1, MPI_LONG, MPI_SUM, win);
        do {
            expected = seen;
            long next = expected + 1;
            MPI_Compare_and_swap(&next, &expected, &seen, MPI_LONG, 0, SWAPPED, win);
            MPI_Win_flush(0, win);
        } while (seen != expected);
        drawn += ticket;
    }
    MPI_Win_unlock_all(win);
    MPI_Barrier(WORLD);
    for (int i = 0; i < ROUNDS; i++) {
        long value;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
        MPI_Get(&value, 1, MPI_LONG, 0, UNDER_LOCK, 1, MPI_LONG, win);
        MPI_Win_flush(0, win);
        value++;
        MPI_Put(&value, 1, MPI_LONG, 0, UNDER_LOCK, 1, MPI_LONG, win);
        MPI_Win_unlock(0, win);
    }
    MPI_Allreduce(&drawn, &total, 1, MPI_LONG, MPI_SUM, WORLD);
    MPI_Win_free(&win);
    long all = ROUNDS * ranks;
    EQUAL(total, all * (all - 1) / 2);
    for (int slot = 0; slot < SLOTS; slot++)
        EQUAL(slots[slot], rank == 0 ? all : 0);
    MPI_Info_free(&info);
    free(slots);
}

static void attached_memory(void)
{
    enum { N = 5000 };
    static double mine[N], added[N];
    MPI_Aint here, there;
    MPI_Win win;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &win);
    MPI_Win_attach(win, mine, sizeof mine);
    MPI_Get_address(mine, &here);
    MPI_Sendrecv(&here, 1, MPI_AINT, left, 0, &there, 1, MPI_AINT, right, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < N; i++)
        added[i] = i + rank;
    MPI_Win_fence(0, win);
    for (int twice = 0; twice < 2; twice++)
        MPI_Accumulate(added, N, MPI_DOUBLE, right, there, N, MPI_DOUBLE, MPI_SUM, win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    for (int i = 0; i < N; i++)
        EQUAL(mine[i], 2 * (i + left));
    MPI_Win_detach(win, mine);
    MPI_Win_free(&win);
}

void one_sided(void)
{
    puts_and_gets();
    counters(0);
    counters(1);
    attached_memory();
}
