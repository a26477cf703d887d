/* fi_msg(3) and fi_tagged(3). */
#include "harness.h"

#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { FORMS = 6, TAG = 0x51, DATA = 0x77 };

/* Sends in one of the six ways, and says whether that carries data and makes an entry. */
static void send_in_form(int form, int tagged, char *bytes, size_t len, int *data, int *entry)
{
    struct iovec iov[] = {{bytes, len / 3}, {0, 0}, {bytes + len / 3, len - len / 3}};
    struct fi_msg msg = {iov, 0, 3, 0, CX(1), DATA};
    struct fi_msg_tagged tmsg = {iov, 0, 3, 0, TAG, 0, CX(1), DATA};
    struct fid_ep *ep = a->ep;
    *data = form >= 2 && form <= 4;
    *entry = form < 4;
    switch (form) {
    case 0:
        OK(tagged ? fi_tsend(ep, bytes, len, 0, 0, TAG, CX(1)) : fi_send(ep, bytes, len, 0, 0, CX(1)));
        break;
    case 1:
        OK(tagged ? fi_tsendv(ep, iov, 0, 3, 0, TAG, CX(1)) : fi_sendv(ep, iov, 0, 3, 0, CX(1)));
        break;
    case 2:
        OK(tagged ? fi_tsendmsg(ep, &tmsg, FI_REMOTE_CQ_DATA | FI_DELIVERY_COMPLETE)
                  : fi_sendmsg(ep, &msg, FI_REMOTE_CQ_DATA | FI_TRANSMIT_COMPLETE));
        break;
    case 3:
        OK(tagged ? fi_tsenddata(ep, bytes, len, 0, DATA, 0, TAG, CX(1))
                  : fi_senddata(ep, bytes, len, 0, DATA, 0, CX(1)));
        break;
    case 4:
        OK(tagged ? fi_tinjectdata(ep, bytes, len, DATA, 0, TAG) : fi_injectdata(ep, bytes, len, DATA, 0));
        break;
    default:
        OK(tagged ? fi_tinject(ep, bytes, len, 0, TAG) : fi_inject(ep, bytes, len, 0));
    }
}

static void receive_in_form(int form, int tagged, char *room, size_t len)
{
    struct iovec iov[] = {{room, len / 2}, {room + len / 2, len - len / 2}};
    struct fi_msg msg = {iov, 0, 2, ANY, CX(2), 0};
    struct fi_msg_tagged tmsg = {iov, 0, 2, 0, TAG, 0, CX(2), 0};
    struct fid_ep *ep = b->ep;
    if (form == 0)
        OK(tagged ? fi_trecv(ep, room, len, 0, ANY, TAG, 0, CX(2)) : fi_recv(ep, room, len, 0, 0, CX(2)));
    else if (form == 1)
        OK(tagged ? fi_trecvv(ep, iov, 0, 2, 0, TAG, 0, CX(2)) : fi_recvv(ep, iov, 0, 2, ANY, CX(2)));
    else
        OK(tagged ? fi_trecvmsg(ep, &tmsg, 0) : fi_recvmsg(ep, &msg, 0));
}

TEST(every_form_of_send_reaches_every_form_of_receive)
{
    PAIR(.threading = FI_THREAD_DOMAIN, .av_type = FI_AV_MAP);
    size_t inject = a->info->tx_attr->inject_size, sizes[] = {0, 1, 257, inject, 300001};
    char *bytes = malloc(LARGE), *room = malloc(LARGE);
    for (unsigned round = 0; round < COUNT(sizes) * FORMS * 3 * 2; round++) {
        int tagged = round % 2, receive = round / 2 % 3, send = round / 6 % FORMS, data, entry;
        size_t len = sizes[round / 6 / FORMS];
        if (send >= 4 && len > inject)
            continue;
        uint64_t kind = tagged ? FI_TAGGED : FI_MSG;
        send_in_form(send, tagged, fill(bytes, len, round), len, &data, &entry);
        if (!entry)
            memset(bytes, 0, len);
        receive_in_form(receive, tagged, room, len + 3);
        struct fi_cq_tagged_entry got = success(b->rx, CX(2));
        EQUAL(got.flags, kind | FI_RECV | (data ? FI_REMOTE_CQ_DATA : 0));
        EQUAL(got.len, len);
        EQUAL(got.tag, tagged ? TAG : 0);
        EQUAL(got.data, data ? DATA : 0);
        VERIFY(room, len, round);
        if (entry)
            EQUAL(success(a->tx, CX(1)).flags, kind | FI_SEND);
        nothing(a->tx);
    }
}

TEST(all_64_bits_of_tag_mask_and_data_count)
{
    PAIR();
    const uint64_t top = 1ull << 63;
    OK(fi_trecv(b->ep, 0, 0, 0, ANY, 1, 0, CX(1)));
    OK(fi_recv(b->ep, 0, 0, 0, ANY, CX(2)));
    OK(fi_trecv(b->ep, 0, 0, 0, ANY, 1, top, CX(3)));
    OK(fi_tinjectdata(a->ep, 0, 0, ~0ull, 0, top | 1));
    struct fi_cq_tagged_entry got = success(b->rx, CX(3));
    CHECK(got.tag == (top | 1) && got.data == ~0ull);
    OK(fi_tinject(a->ep, 0, 0, 0, 1));
    success(b->rx, CX(1));
    nothing(b->rx);
}

TEST(a_directed_receive_takes_only_its_source_and_entries_name_it)
{
    PAIR();
    struct node *c = NODE();
    struct fi_cq_tagged_entry entry;
    fi_addr_t from;
    OK(insert(c, b->name));
    OK(fi_trecv(b->ep, 0, 0, 0, 0, 5, 0, CX(1)));
    OK(fi_trecv(b->ep, 0, 0, 0, ANY, 5, 0, CX(2)));
    OK(fi_tinject(c->ep, 0, 0, 0, 5));
    EQUAL(fi_cq_sreadfrom(b->rx, &entry, 1, &from, 0, -1), 1);
    CHECK(entry.op_context == CX(2) && from == FI_ADDR_NOTAVAIL);
    EQUAL(insert(b, c->name), 1);
    OK(fi_trecv(b->ep, 0, 0, 0, 1, 5, 0, CX(3)));
    OK(fi_tinject(c->ep, 0, 0, 0, 5));
    EQUAL(fi_cq_sreadfrom(b->rx, &entry, 1, &from, 0, -1), 1);
    CHECK(entry.op_context == CX(3) && from == 1);
    OK(fi_tinject(a->ep, 0, 0, 0, 5));
    while (fi_cq_readfrom(b->rx, &entry, 1, &from) == -FI_EAGAIN) {}
    CHECK(entry.op_context == CX(1) && from == 0);
    close_node(c);
}

TEST(without_the_capability_the_source_of_a_receive_is_ignored)
{
    PAIR(.caps = FI_MSG);
    OK(fi_recv(b->ep, 0, 0, 0, 99, CX(1)));
    OK(fi_inject(a->ep, 0, 0, 0));
    success(b->rx, CX(1));
}

TEST(truncation_is_an_error_entry_and_the_next_message_is_intact)
{
    PAIR();
    size_t sizes[] = {100, LARGE};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        char room[64] = {0}, text[256];
        OK(fi_tsend(a->ep, patterned(sizes[i], 1), sizes[i], 0, 0, 7, CX(1)));
        OK(fi_tinject(a->ep, patterned(50, 2), 50, 0, 7));
        OK(fi_trecv(b->ep, room, 40, 0, ANY, 7, 0, CX(2)));
        struct fi_cq_err_entry error = failure(b->rx, CX(2), FI_ETRUNC);
        CHECK(error.len == 40 && error.olen == sizes[i] - 40 && error.tag == 7 && !room[40]);
        EQUAL(error.flags, FI_TAGGED | FI_RECV);
        VERIFY(room, 40, 1);
        CHECK(strstr(fi_cq_strerror(b->rx, error.prov_errno, error.err_data, text, sizeof text), "40"));
        success(a->tx, CX(1));
        OK(fi_trecv(b->ep, room, 64, 0, ANY, 7, 0, CX(3)));
        EQUAL(success(b->rx, CX(3)).len, 50);
        VERIFY(room, 50, 2);
    }
}

static void search(uint64_t tag, void *context, uint64_t flags, struct iovec room)
{
    OK(fi_trecvmsg(b->ep, &(struct fi_msg_tagged){&room, 0, 1, ANY, tag, 0, context, 0}, flags));
}

TEST(peek_claim_and_discard)
{
    PAIR();
    struct fi_context first, second;
    struct iovec none = {0}, room = {malloc(LARGE), LARGE};
    search(1, CX(1), FI_PEEK, none);
    failure(b->rx, CX(1), FI_ENOMSG);
    OK(fi_tsenddata(a->ep, patterned(LARGE, 1), LARGE, 0, DATA, 0, 1, CX(9)));
    for (size_t len = 1; len <= 3; len++)
        OK(fi_tinject(a->ep, "abc", len, 0, 1));
    OK(fi_tinject(a->ep, 0, 0, 0, 2));
    search(2, CX(2), 0, none);
    success(b->rx, CX(2));

    search(1, CX(1), FI_PEEK, none);
    struct fi_cq_tagged_entry seen = success(b->rx, CX(1));
    CHECK(seen.len == LARGE && seen.tag == 1 && seen.data == DATA && !seen.buf);
    search(1, &first, FI_PEEK | FI_CLAIM, none);
    EQUAL(success(b->rx, &first).len, LARGE);
    search(1, &second, FI_PEEK | FI_CLAIM, none);
    EQUAL(success(b->rx, &second).len, 1);
    search(1, CX(1), FI_PEEK | FI_DISCARD, none);
    EQUAL(success(b->rx, CX(1)).len, 2);
    search(1, &second, FI_CLAIM | FI_DISCARD, none);
    success(b->rx, &second);
    search(1, CX(3), 0, room);
    EQUAL(success(b->rx, CX(3)).len, 3);
    search(1, &first, FI_CLAIM, room);
    EQUAL(success(b->rx, &first).len, LARGE);
    VERIFY(room.iov_base, LARGE, 1);
    success(a->tx, CX(9));
    search(1, CX(1), FI_PEEK, none);
    failure(b->rx, CX(1), FI_ENOMSG);
}

TEST(a_cancelled_receive_takes_no_message)
{
    PAIR();
    OK(fi_trecv(b->ep, 0, 0, 0, ANY, 1, 0, CX(1)));
    OK(fi_trecv(b->ep, 0, 0, 0, ANY, 1, 0, CX(2)));
    OK(fi_cancel(&b->ep->fid, CX(1)));
    failure(b->rx, CX(1), FI_ECANCELED);
    OK(fi_tinject(a->ep, 0, 0, 0, 1));
    success(b->rx, CX(2));
    OK(fi_cancel(&b->ep->fid, CX(2)));
    nothing(b->rx);
}

static void post_many(char *room, size_t len, void *context)
{
    OK(fi_recvmsg(b->ep, &(struct fi_msg){&(struct iovec){room, len}, 0, 1, ANY, context, 0},
                  FI_MULTI_RECV));
}

TEST(multi_receive_buffers_fill_in_turn_and_are_released)
{
    PAIR();
    static _Alignas(8) char room[3][1000];
    size_t minimum = 300, len = sizeof minimum;
    OK(fi_setopt(&b->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, len));
    OK(fi_getopt(&b->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, &len));
    EQUAL(minimum, 300);
    post_many(room[0], 1000, room[0]);
    post_many(room[1], 1000, room[1]);
    OK(fi_recv(b->ep, room[2], 1000, 0, ANY, room[2]));
    for (unsigned i = 0; i < 7; i++)
        OK(fi_inject(a->ep, patterned(250, i), 250, 0));
    for (unsigned i = 0; i < 6; i++) {
        struct fi_cq_tagged_entry got = success(b->rx, room[i / 3]);
        EQUAL(got.flags, FI_MSG | FI_RECV | (i % 3 == 2 ? FI_MULTI_RECV : 0));
        CHECK(got.buf == room[i / 3] + i % 3 * 256 && got.len == 250);
        VERIFY(got.buf, 250, i);
    }
    success(b->rx, room[2]);
    VERIFY(room[2], 250, 6);
}

TEST(multi_receive_buffers_can_be_cancelled)
{
    PAIR();
    static char room[3][1000];
    for (int i = 0; i < 3; i++)
        post_many(room[i], 1000, room[i]);
    for (int i = 1; i >= 0; i--) {
        OK(fi_cancel(&b->ep->fid, room[i]));
        CHECK(failure(b->rx, room[i], FI_ECANCELED).flags & FI_MULTI_RECV);
    }
    OK(fi_inject(a->ep, "x", 1, 0));
    success(b->rx, room[2]);
}

TEST(selective_completion_reports_what_asks_and_what_fails)
{
    PAIR(.cq_flags = FI_SELECTIVE_COMPLETION);
    OK(fi_trecv(b->ep, 0, 0, 0, ANY, 1, 0, CX(1)));
    OK(fi_trecv(b->ep, 0, 0, 0, ANY, 2, 0, CX(2)));
    search(3, CX(3), FI_COMPLETION, (struct iovec){0});
    OK(fi_tsend(a->ep, 0, 0, 0, 0, 1, CX(4)));
    OK(fi_tsend(a->ep, "x", 1, 0, 0, 2, CX(5)));
    OK(fi_tsendmsg(a->ep, &(struct fi_msg_tagged){.tag = 3, .context = CX(6)}, FI_COMPLETION));
    success(a->tx, CX(6));
    failure(b->rx, CX(2), FI_ETRUNC);
    success(b->rx, CX(3));
}

TEST(delivery_does_not_wait_for_an_earlier_message_to_be_matched)
{
    setenv("FABRIC_BUDGET", "1M", 1);
    PAIR();
    OK(fi_tsend(a->ep, patterned(LARGE, 1), LARGE, 0, 0, 1, CX(1)));
    OK(fi_tsendmsg(a->ep, &(struct fi_msg_tagged){.tag = 2, .context = CX(2)}, FI_DELIVERY_COMPLETE));
    success(a->tx, CX(2));
}

TEST(injections_push_back_and_yet_a_receive_reaches_past_them)
{
    setenv("FABRIC_BUDGET", "1M", 1);
    PAIR();
    enum { FLOOD = 3000, LEN = 8192 };
    static char bytes[LEN];
    long refusals = 0;
    OK(fi_trecv(b->ep, 0, 0, 0, ANY, 2, 0, CX(2)));
    for (int i = 0; i <= FLOOD; i++) {
        ssize_t result;
        while ((result = fi_tinjectdata(a->ep, bytes, i < FLOOD ? LEN : 0, i, 0, 1 + i / FLOOD)) == -FI_EAGAIN)
            refusals++;
        OK(result);
    }
    CHECK(refusals > 0);
    success(b->rx, CX(2));
    for (int i = 0; i < FLOOD; i++) {
        OK(fi_trecv(b->ep, bytes, LEN, 0, ANY, 1, 0, CX(1)));
        EQUAL(success(b->rx, CX(1)).data, i);
    }
}

TEST(injections_wait_at_their_ceiling_and_lose_nothing)
{
    setenv("FABRIC_BUDGET", "1M", 1);
    setenv("FI_WEFT_BACKLOG", "2M", 1);
    PAIR();
    enum { LEN = 8192, MOST = (3 << 20) / LEN };
    static char bytes[LEN], other;
    int sent = 0;
    /* A receive alone is no sign that its program waits for it. */
    OK(fi_trecv(b->ep, &other, 1, 0, ANY, 2, 0, CX(2)));
    /* Many times the standstill after which a limit below the ceiling gives way. */
    for (int refusals = 0; refusals < 200;) {
        ssize_t result = fi_tinjectdata(a->ep, bytes, LEN, sent, 0, 1);
        CHECK(result == 0 || result == -FI_EAGAIN);
        result ? refusals++, usleep(500) : sent++;
        CHECK(sent <= MOST);
    }
    CHECK(sent > MOST / 2);
    for (int i = 0; i < sent; i++) {
        OK(fi_trecv(b->ep, bytes, LEN, 0, ANY, 1, 0, CX(1)));
        EQUAL(success(b->rx, CX(1)).data, i);
    }
    OK(fi_tinject(a->ep, bytes, LEN, 0, 1));
}

TEST(injections_pass_their_ceiling_for_a_receiver_that_wants_a_later_one)
{
    setenv("FABRIC_BUDGET", "1M", 1);
    setenv("FI_WEFT_BACKLOG", "2M", 1);
    PAIR();
    enum { LEN = 8192, FLOOD = (8 << 20) / LEN };
    static char bytes[LEN], wanted[LEN];
    struct fi_cq_tagged_entry entry;
    OK(fi_trecv(b->ep, wanted, LEN, 0, ANY, 2, 0, CX(2)));
    for (int sent = 0; sent <= FLOOD;) {
        ssize_t result = fi_tinjectdata(a->ep, bytes, LEN, sent, 0, sent < FLOOD ? 1 : 2);
        CHECK(result == 0 || result == -FI_EAGAIN);
        if (result)
            EQUAL(fi_cq_read(b->rx, &entry, 1), -FI_EAGAIN);
        else
            sent++;
    }
    EQUAL(success(b->rx, CX(2)).data, FLOOD);
    for (int i = 0; i < FLOOD; i++) {
        OK(fi_trecv(b->ep, bytes, LEN, 0, ANY, 1, 0, CX(1)));
        EQUAL(success(b->rx, CX(1)).data, i);
    }
}

/* Starts a process that is address 0 of `a`, has sent it one message, and then only waits. */
static pid_t start_peer(void)
{
    int down[2];
    char name[FI_NAME_MAX];
    OK(pipe(down));
    pid_t child = fork();
    if (child == 0) {
        /* If it is stopped when its case fails, it never sees the pipe close. */
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        close(down[1]);
        b = NODE();
        EQUAL(read(down[0], name, sizeof name), sizeof name);
        OK(fi_inject(b->ep, b->name, sizeof b->name, insert(b, name)));
        _exit(read(down[0], name, 1));
    }
    a = NODE(.counters = 1);
    EQUAL(write(down[1], a->name, sizeof name), sizeof name);
    OK(fi_recv(a->ep, name, sizeof name, 0, ANY, CX(1)));
    success(a->rx, CX(1));
    OK(insert(a, name));
    return child;
}

static void *close_endpoint(void *node)
{
    OK(fi_close(&((struct node *)node)->ep->fid));
    return 0;
}

/* Closing the region no longer reaches that endpoint, and then its memory may be freed. */
TEST(an_endpoint_that_is_slow_to_close_gives_up_its_regions_first)
{
    OK(setenv("FABRIC_CLOSE_TIMEOUT", "40s", 1));
    pid_t peer = start_peer();
    uint64_t target = 5, value = 0;
    struct fid_mr *mr;
    OK(fi_mr_reg(a->domain, &target, 8, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &mr, 0));
    b = NODE();
    OK(fi_read(b->ep, &value, 8, 0, insert(b, a->name), 0, 0, CX(1)));
    success(b->tx, CX(1));
    EQUAL(value, 5);

    /* The close waits until this is delivered. */
    OK(kill(peer, SIGSTOP));
    EQUAL(waitpid(peer, 0, WUNTRACED), peer);
    OK(fi_inject(a->ep, "", 1, 0));
    pthread_t closer;
    OK(pthread_create(&closer, 0, close_endpoint, a));
    do
        OK(fi_read(b->ep, &value, 8, 0, 0, 0, 0, CX(2)));
    while (fi_cq_sread(b->tx, &(struct fi_cq_tagged_entry){0}, 1, 0, -1) == 1);
    failure(b->tx, CX(2), FI_EACCES);

    OK(fi_close(&mr->fid));
    value = 6;
    OK(fi_writemsg(b->ep,
                   &(struct fi_msg_rma){&(struct iovec){&value, 8}, 0, 1, 0,
                                        &(struct fi_rma_iov){0, 8, 0}, 1, CX(3), 0},
                   FI_DELIVERY_COMPLETE));
    failure(b->tx, CX(3), FI_EACCES);
    EQUAL(target, 5);
    /* Nothing but the stopped peer lets it go. */
    OK(kill(peer, SIGCONT));
    OK(pthread_join(closer, 0));
    a->ep = 0;
}

TEST(delivery_waits_for_a_stopped_peer)
{
    pid_t peer = start_peer();
    OK(kill(peer, SIGSTOP));
    EQUAL(waitpid(peer, 0, WUNTRACED), peer);
    OK(fi_sendmsg(a->ep, &(struct fi_msg){.context = CX(1)}, FI_DELIVERY_COMPLETE));
    ssize_t early = fi_cq_sread(a->tx, &(struct fi_cq_tagged_entry){0}, 1, 0, 100);
    OK(kill(peer, SIGCONT));
    EQUAL(early, -FI_EAGAIN);
    success(a->tx, CX(1));
}

TEST(a_peers_death_is_an_error_entry)
{
    pid_t peer = start_peer();
    OK(fi_trecv(a->ep, 0, 0, 0, 0, 1, 0, CX(1)));
    OK(fi_trecv(a->ep, 0, 0, 0, ANY, 1, 0, CX(2)));
    OK(kill(peer, SIGKILL));
    CHECK(failure(a->rx, CX(1), FI_ECONNRESET).err_data_size > 1);
    EQUAL(fi_cntr_readerr(a->receives), 1);
    OK(fi_tsend(a->ep, "x", 1, 0, 0, 1, CX(3)));
    EQUAL(fi_cntr_wait(a->sends, 1, 100) != 0, 1);
    failure(a->tx, CX(3), FI_ECONNRESET);
    OK(fi_tinject(a->ep, "x", 1, 0, 1));
    failure(a->tx, a, FI_ECONNRESET);
    OK(fi_tinject(a->ep, 0, 0, insert(a, a->name), 1));
    success(a->rx, CX(2));
}
