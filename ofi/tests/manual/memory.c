/* fi_mr(3), fi_rma(3) and fi_atomic(3). `a` initiates and `b` is the target. */
#include "harness.h"

enum { KEY = 0, BOTH = FI_REMOTE_READ | FI_REMOTE_WRITE };

static struct fid_mr *expose(void *memory, size_t len, uint64_t access, uint64_t key)
{
    struct fid_mr *mr;
    OK(fi_mr_reg(b->domain, memory, len, access, 0, key, 0, &mr, 0));
    return mr;
}

TEST(every_form_of_write_and_read_moves_its_range)
{
    PAIR(.counters = 1, .mr_mode = FI_MR_PROV_KEY);
    char *target = calloc(1, LARGE + 16), *back = malloc(LARGE), *bytes = malloc(LARGE);
    struct fid_mr *mr = expose(target, LARGE + 16, BOTH, 0);
    uint64_t key = fi_mr_key(mr);
    size_t sizes[] = {0, 9, 5000, LARGE};
    for (unsigned round = 0; round < COUNT(sizes) * 3; round++) {
        size_t len = sizes[round / 3], cut = len / 3;
        fill(bytes, len, round);
        struct iovec from[] = {{bytes, cut}, {bytes + cut, len - cut}};
        struct iovec into[] = {{back, cut}, {back + cut, len - cut}};
        struct fi_rma_iov ranges[] = {{3, len / 2, key}, {3 + len / 2, len - len / 2, key}};
        if (round % 3 == 0) {
            OK(fi_write(a->ep, bytes, len, 0, 0, 3, key, CX(1)));
            OK(fi_read(a->ep, back, len, 0, 0, 3, key, CX(1)));
        } else if (round % 3 == 1) {
            OK(fi_writev(a->ep, from, 0, 2, 0, 3, key, CX(1)));
            OK(fi_readv(a->ep, into, 0, 2, 0, 3, key, CX(1)));
        } else {
            OK(fi_writemsg(a->ep, &(struct fi_msg_rma){from, 0, 2, 0, ranges, 2, CX(1), 0},
                           FI_DELIVERY_COMPLETE));
            OK(fi_readmsg(a->ep, &(struct fi_msg_rma){into, 0, 2, 0, ranges, 2, CX(1), 0}, 0));
        }
        uint64_t first = success(a->tx, CX(1)).flags, second = success(a->tx, CX(1)).flags;
        CHECK((first & second) == FI_RMA && (first ^ second) == (FI_READ | FI_WRITE));
        VERIFY(target + 3, len, round);
        VERIFY(back, len, round);
        CHECK(!target[2] && !target[3 + len]);
        CHECK(fi_cntr_read(a->reads) == round + 1 && fi_cntr_read(a->writes) == round + 1);
    }
    nothing(b->rx);
    OK(fi_close(&mr->fid));
}

TEST(a_write_does_not_overtake_an_earlier_read)
{
    PAIR();
    char *target = patterned(LARGE, 1), *back = malloc(LARGE);
    struct fid_mr *mr = expose(target, LARGE, BOTH, KEY);
    for (unsigned round = 1; round <= 4; round++) {
        fill(target, LARGE, round);
        OK(fi_read(a->ep, back, LARGE, 0, 0, 0, KEY, CX(1)));
        OK(fi_write(a->ep, "overtaken", 9, 0, 0, LARGE - 9, KEY, CX(1)));
        success(a->tx, CX(1));
        success(a->tx, CX(1));
        VERIFY(back, LARGE, round);
    }
    OK(fi_close(&mr->fid));
}

TEST(data_with_a_write_is_reported_after_its_bytes_have_landed)
{
    PAIR(.counters = 1);
    char *target = calloc(1, LARGE), word[] = "word";
    struct fid_mr *mr = expose(target, LARGE, FI_REMOTE_WRITE, KEY);
    OK(fi_writedata(a->ep, patterned(LARGE, 1), LARGE, 0, 7, 0, 0, KEY, CX(1)));
    struct fi_cq_tagged_entry got = success(b->rx, 0);
    EQUAL(got.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    CHECK(got.data == 7 && got.len == LARGE);
    VERIFY(target, LARGE, 1);
    success(a->tx, CX(1));
    OK(fi_inject_write(a->ep, word, 4, 0, 0, KEY));
    OK(fi_inject_writedata(a->ep, word, 5, 8, 0, 4, KEY));
    word[0] = 0;
    EQUAL(success(b->rx, 0).data, 8);
    OK(strcmp(target, "wordword"));
    OK(fi_cntr_wait(a->writes, 3, -1));
    nothing(a->tx);
    EQUAL(fi_cntr_read(b->receives), 0);
    OK(fi_close(&mr->fid));
}

TEST(an_access_beyond_its_key_fails_alone)
{
    PAIR();
    uint64_t target[2] = {5, 6}, value = 1;
    struct fid_mr *mr = expose(target, 8, FI_REMOTE_READ, KEY), *twin;
    EQUAL(fi_mr_reg(b->domain, target, 8, BOTH, 0, KEY, 0, &twin, 0), -FI_ENOKEY);
    EQUAL(fi_mr_reg(b->domain, 0, SIZE_MAX, BOTH, 0, 1, 0, &twin, 0), -FI_EINVAL);
    EQUAL(fi_close(&b->domain->fid), -FI_EBUSY);
    OK(fi_writedata(a->ep, &value, 8, 0, 1, 0, 0, KEY, CX(1)));
    failure(a->tx, CX(1), FI_EACCES);
    OK(fi_atomic(a->ep, &value, 1, 0, 0, 0, KEY, FI_UINT64, FI_SUM, CX(2)));
    failure(a->tx, CX(2), FI_EACCES);
    OK(fi_read(a->ep, &value, 8, 0, 0, 1, KEY, CX(3)));
    failure(a->tx, CX(3), FI_EACCES);
    OK(fi_read(a->ep, &value, 8, 0, 0, 0, KEY, CX(4)));
    success(a->tx, CX(4));
    CHECK(value == 5 && target[0] == 5);
    OK(fi_close(&mr->fid));
    OK(fi_read(a->ep, &value, 8, 0, 0, 0, KEY, CX(5)));
    failure(a->tx, CX(5), FI_EACCES);
    nothing(b->rx);

    /* The key may be used again, for other memory. */
    mr = expose(target + 1, 8, FI_REMOTE_READ, KEY);
    OK(fi_read(a->ep, &value, 8, 0, 0, 0, KEY, CX(6)));
    success(a->tx, CX(6));
    EQUAL(value, 6);
    OK(fi_close(&mr->fid));
}

TEST(a_region_is_reached_through_every_endpoint_of_its_domain)
{
    PAIR();
    uint64_t target = 0, one = 1;
    struct fid_mr *mr = expose(&target, 8, BOTH, KEY);
    struct fid_ep *late;
    char name[FI_NAME_MAX];
    OK(fi_endpoint(b->domain, b->info, &late, 0));
    OK(fi_ep_bind(late, &b->av->fid, 0));
    OK(fi_ep_bind(late, &b->rx->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_enable(late));
    OK(fi_getname(&late->fid, name, &(size_t){sizeof name}));
    EQUAL(insert(a, name), 1);
    for (int i = 0; i < 200; i++)
        OK(fi_atomic(a->ep, &one, 1, 0, i % 2, 0, KEY, FI_UINT64, FI_SUM, CX(1)));
    for (int i = 0; i < 200; i++)
        success(a->tx, CX(1));
    EQUAL(target, 200);
    OK(fi_close(&late->fid));
    OK(fi_close(&mr->fid));
}

static uint64_t model(enum fi_op op, uint64_t old, uint64_t operand)
{
    switch (op) {
    case FI_SUM: return old + operand;
    case FI_BOR: return old | operand;
    case FI_BAND: return old & operand;
    case FI_BXOR: return old ^ operand;
    case FI_ATOMIC_READ: return old;
    case FI_ATOMIC_WRITE: return operand;
    default: abort();
    }
}

TEST(every_atomic_that_is_called_valid_works_and_no_other_is_taken)
{
    PAIR();
    enum { N = 3 };
    uint64_t target[N + 1], operands[N], results[N], before[N + 1];
    struct fid_mr *mr = expose(target, sizeof target, BOTH, KEY);
    int valid = 0;
    for (int type = 0; type < FI_DATATYPE_LAST; type++) {
        for (int op = 0; op < FI_ATOMIC_OP_LAST; op++) {
            struct fi_atomic_attr attr;
            size_t count;
            int answer = fi_fetch_atomicvalid(a->ep, type, op, &count);
            EQUAL(fi_query_atomic(a->domain, type, op, &attr, FI_FETCH_ATOMIC), answer);
            memcpy(before, fill(target, sizeof target, op), sizeof target);
            fill(operands, sizeof operands, 99);
            EQUAL(fi_fetch_atomic(a->ep, op == FI_ATOMIC_READ ? 0 : operands, N, 0, results, 0, 0, 0,
                                  KEY, type, op, CX(1)), answer);
            if (answer) {
                EQUAL(answer, -FI_EOPNOTSUPP);
                continue;
            }
            valid++;
            EQUAL(success(a->tx, CX(1)).flags, FI_ATOMIC | FI_READ);
            size_t size = attr.size;
            OK(memcmp(results, before, N * size));
            for (size_t at = 0; at < N * size; at += size) {
                uint64_t old = 0, operand = 0;
                memcpy(&old, (char *)before + at, size);
                memcpy(&operand, (char *)operands + at, size);
                memcpy((char *)before + at, &(uint64_t){model(op, old, operand)}, size);
            }
            OK(memcmp(target, before, sizeof target));
            EQUAL(fi_fetch_atomic(a->ep, operands, count + 1, 0, results, 0, 0, 0, KEY, type, op, 0),
                  -FI_EMSGSIZE);
        }
    }
    EQUAL(valid, 4 * 6 + 2 * 2);
    OK(fi_close(&mr->fid));
}

TEST(every_form_of_atomic_takes_effect_in_order)
{
    PAIR();
    int32_t target[3] = {0}, step[2] = {1, -1}, old[2], expected[2];
    struct fid_mr *mr = expose(target, sizeof target, BOTH, KEY);
    struct fi_ioc steps[] = {{step, 1}, {step + 1, 1}}, olds = {old, 2}, compared = {expected, 2};
    struct fi_rma_ioc ranges[] = {{0, 1, KEY}, {4, 1, KEY}};
    struct fi_msg_atomic msg = {steps, 0, 2, 0, ranges, 2, FI_INT32, FI_SUM, CX(1), 0};
    size_t count;
    OK(fi_atomicvalid(a->ep, FI_INT32, FI_SUM, &count));
    OK(fi_compare_atomicvalid(a->ep, FI_INT32, FI_CSWAP, &count));
    OK(fi_inject_atomic(a->ep, step, 2, 0, 0, KEY, FI_INT32, FI_SUM));
    OK(fi_atomic(a->ep, step, 2, 0, 0, 0, KEY, FI_INT32, FI_SUM, CX(1)));
    OK(fi_atomicv(a->ep, steps, 0, 2, 0, 0, KEY, FI_INT32, FI_SUM, CX(1)));
    OK(fi_atomicmsg(a->ep, &msg, FI_INJECT));
    OK(fi_fetch_atomicv(a->ep, steps, 0, 2, &olds, 0, 1, 0, 0, KEY, FI_INT32, FI_SUM, CX(1)));
    for (int i = 0; i < 4; i++)
        success(a->tx, CX(1));
    CHECK(old[0] == 4 && old[1] == -4);
    OK(fi_fetch_atomicmsg(a->ep, &msg, &olds, 0, 1, 0));
    success(a->tx, CX(1));
    CHECK(old[0] == 5 && old[1] == -5);

    /* In each round the first element matches and the second does not. */
    msg.op = FI_CSWAP;
    for (int form = 0; form < 3; form++) {
        expected[0] = 6 + form, expected[1] = 0, step[0] = 7 + form;
        OK(form == 0   ? fi_compare_atomic(a->ep, step, 2, 0, expected, 0, old, 0, 0, 0, KEY, FI_INT32,
                                           FI_CSWAP, CX(1))
           : form == 1 ? fi_compare_atomicv(a->ep, steps, 0, 2, &compared, 0, 1, &olds, 0, 1, 0, 0, KEY,
                                            FI_INT32, FI_CSWAP, CX(1))
                       : fi_compare_atomicmsg(a->ep, &msg, &compared, 0, 1, &olds, 0, 1, 0));
        success(a->tx, CX(1));
        CHECK(old[0] == 6 + form && old[1] == -6);
    }
    CHECK(target[0] == 9 && target[1] == -6 && target[2] == 0);
    OK(fi_close(&mr->fid));
}
