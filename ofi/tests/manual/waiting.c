/* fi_cq(3), fi_cntr(3), fi_trywait(3) and threads. */
#include "harness.h"

#include <poll.h>
#include <pthread.h>
#include <time.h>

TEST(each_format_writes_its_fields_and_no_more)
{
    size_t words[] = {[FI_CQ_FORMAT_CONTEXT] = 1, [FI_CQ_FORMAT_MSG] = 3, [FI_CQ_FORMAT_DATA] = 5,
                      [FI_CQ_FORMAT_TAGGED] = 6};
    for (int format = FI_CQ_FORMAT_CONTEXT; format <= FI_CQ_FORMAT_TAGGED; format++) {
        struct node *node = NODE(.format = format, .counters = 1);
        uint64_t entries[13] = {0};
        uint64_t expected[] = {9, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, 1, 0, 7, 5};
        fi_addr_t self = insert(node, node->name);
        for (int i = 0; i < 3; i++) {
            OK(fi_trecv(node->ep, &entries[12], 1, 0, ANY, 5, 0, CX(9)));
            OK(fi_tinjectdata(node->ep, "", 1, 7, self, 5));
        }
        OK(fi_cntr_wait(node->receives, 3, -1));
        EQUAL(fi_cq_read(node->rx, 0, 0), 0);
        EQUAL(fi_cq_read(node->rx, entries, 2), 2);
        for (size_t at = 0; at < COUNT(entries); at++)
            EQUAL(entries[at], at < 2 * words[format] ? expected[at % words[format]] : 0);
        close_node(node);
    }
}

TEST(an_explanation_fits_the_room_that_the_caller_brings)
{
    PAIR();
    char room[9] = "........";
    struct fi_cq_err_entry error = {.err_data = room, .err_data_size = 4};
    EQUAL(fi_cq_readerr(b->rx, &error, 0), -FI_EAGAIN);
    OK(fi_recv(b->ep, 0, 0, 0, ANY, CX(1)));
    OK(fi_inject(a->ep, "x", 1, 0));
    EQUAL(fi_cq_sread(b->rx, &(struct fi_cq_tagged_entry){0}, 1, 0, -1), -FI_EAVAIL);
    EQUAL(fi_cq_readerr(b->rx, &error, 0), 1);
    CHECK(error.err_data == room && error.err_data_size == 4 && strlen(room) == 3 && room[4] == '.');
}

static double seconds(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

TEST(a_blocking_read_sleeps_until_its_time_is_up)
{
    PAIR();
    double wall = seconds(CLOCK_MONOTONIC), cpu = seconds(CLOCK_THREAD_CPUTIME_ID);
    EQUAL(fi_cq_sread(a->rx, &(struct fi_cq_tagged_entry){0}, 1, 0, 300), -FI_EAGAIN);
    CHECK(seconds(CLOCK_MONOTONIC) - wall >= 0.3);
    CHECK(seconds(CLOCK_THREAD_CPUTIME_ID) - cpu < 0.05);
    struct fid_cq *polled;
    OK(fi_cq_open(a->domain, &(struct fi_cq_attr){0}, &polled, 0));
    EQUAL(fi_cq_sread(polled, &(struct fi_cq_entry){0}, 1, 0, 0), -FI_EINVAL);
    EQUAL(fi_control(&polled->fid, FI_GETWAIT, &(int){0}), -FI_ENODATA);
    OK(fi_close(&polled->fid));
}

static void *read_for_ever(void *cq)
{
    return CX(fi_cq_sread(cq, &(struct fi_cq_tagged_entry){0}, 1, 0, -1));
}

TEST(a_signal_ends_a_blocking_read)
{
    a = NODE();
    pthread_t thread;
    void *result;
    OK(pthread_create(&thread, 0, read_for_ever, a->rx));
    usleep(20000);
    OK(fi_cq_signal(a->rx));
    OK(pthread_join(thread, &result));
    EQUAL(result, -FI_EAGAIN);
}

/* Waits until `object` lets us sleep and its descriptor is quiet, and returns that. */
static struct pollfd settle(struct node *node, struct fid *object)
{
    struct pollfd wait = {.events = POLLIN};
    OK(fi_control(object, FI_GETWAIT, &wait.fd));
    while (fi_trywait(node->fabric, &object, 1) || poll(&wait, 1, 5)) {}
    return wait;
}

TEST(the_wait_descriptor_is_quiet_until_something_completes)
{
    PAIR(.counters = 1);
    for (int round = 0; round < 10; round++) {
        struct fid *object = round % 2 ? &b->rx->fid : &b->receives->fid;
        OK(fi_recv(b->ep, 0, 0, 0, ANY, CX(1)));
        EQUAL(fi_cntr_read(b->receives), round);
        struct pollfd wait = settle(b, object);
        /* A call in between must not lose the wake-up. */
        nothing(b->tx);
        OK(fi_inject(a->ep, 0, 0, 0));
        do
            EQUAL(poll(&wait, 1, -1), 1);
        while (fi_trywait(b->fabric, &object, 1) == 0);
        success(b->rx, CX(1));
    }
}

static void *wait_for_five(void *counter)
{
    return CX(fi_cntr_wait(counter, 5, -1));
}

TEST(counters_count_set_add_and_wake)
{
    PAIR(.counters = 1, .cq_flags = FI_SELECTIVE_COMPLETION);
    pthread_t thread;
    void *result;
    OK(fi_recv(b->ep, 0, 0, 0, ANY, CX(1)));
    OK(fi_recv(b->ep, 0, 0, 0, ANY, CX(2)));
    OK(fi_inject(a->ep, 0, 0, 0));
    OK(fi_cntr_wait(b->receives, 1, -1));
    EQUAL(fi_cntr_wait(b->receives, 2, 10), -FI_ETIMEDOUT);
    OK(fi_send(a->ep, "x", 1, 0, 0, 0));
    EQUAL(fi_cntr_wait(b->receives, 2, -1), -FI_EAVAIL);
    CHECK(fi_cntr_read(b->receives) == 1 && fi_cntr_readerr(b->receives) == 1);
    OK(fi_cntr_wait(a->sends, 2, -1));
    OK(fi_cntr_seterr(a->sends, 3));
    OK(fi_cntr_adderr(a->sends, 1));
    EQUAL(fi_cntr_readerr(a->sends), 4);
    OK(pthread_create(&thread, 0, wait_for_five, a->sends));
    usleep(20000);
    OK(fi_cntr_set(a->sends, 4));
    OK(fi_cntr_add(a->sends, 1));
    OK(pthread_join(thread, &result));
    OK(result);
}

enum { THREADS = 3, EACH = 1000 };
static uint64_t total;

/* Whichever thread reads an entry sums its data, so that a lost or doubled one shows. */
static void *exchange(void *argument)
{
    struct node *node = argument;
    for (uint64_t i = 1; i <= EACH; i++) {
        OK(fi_recv(node->ep, 0, 0, 0, ANY, CX(1)));
        OK(fi_senddata(node->ep, 0, 0, 0, i, 0, CX(2)));
        success(node->tx, CX(2));
        __atomic_fetch_add(&total, success(node->rx, CX(1)).data, __ATOMIC_RELAXED);
        if (i % 100 == 0)
            usleep(1000);
    }
    return 0;
}

TEST(threads_share_an_endpoint_and_its_queues)
{
    PAIR(.threading = FI_THREAD_SAFE);
    pthread_t threads[2 * THREADS];
    for (size_t i = 0; i < COUNT(threads); i++)
        OK(pthread_create(&threads[i], 0, exchange, i % 2 ? a : b));
    for (size_t i = 0; i < COUNT(threads); i++)
        OK(pthread_join(threads[i], 0));
    EQUAL(total, THREADS * EACH * (EACH + 1));
}

static int controlled;

/* Each call changes what transfers use, and waking from a pause puts it in the middle of one. */
static void *make_control_calls(void *unused)
{
    for (int i = 0; i < 300; i++) {
        struct fid_mr *mr;
        usleep(100);
        OK(fi_mr_reg(b->domain, &total, sizeof total, FI_REMOTE_READ, 0, i, 0, &mr, 0));
        OK(fi_close(&mr->fid));
    }
    __atomic_store_n(&controlled, 1, __ATOMIC_RELEASE);
    return 0;
}

TEST(control_calls_may_overlap_serialized_transfers)
{
    PAIR(.threading = FI_THREAD_DOMAIN);
    pthread_t thread;
    for (uint64_t i = 0; !__atomic_load_n(&controlled, __ATOMIC_ACQUIRE); i++) {
        OK(fi_recv(b->ep, 0, 0, 0, ANY, CX(1)));
        OK(fi_injectdata(a->ep, 0, 0, i, 0));
        EQUAL(success(b->rx, CX(1)).data, i);
        if (i == 0)
            OK(pthread_create(&thread, 0, make_control_calls, 0));
    }
    OK(pthread_join(thread, 0));
}
