//! What a small packet costs, by count, since times in an emulator mean nothing.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    time::{Duration, Instant},
};

use weft_core::*;

use crate::rig::*;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every call to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Sends `burst` packets with one flush, and polls both sides until they have arrived.
fn round(a: &mut Side, b: &mut Side, conn: ConnId, body: &[u8], burst: usize, events: &mut Events) {
    let (mut sent, mut arrived, start) = (0, 0, Instant::now());
    while arrived < burst {
        while sent < burst && a.endpoint.send(conn, &[], body) {
            sent += 1;
        }
        a.endpoint.poll(events);
        b.endpoint.poll(events);
        arrived += events.packets.drain(..).count();
        assert!(start.elapsed() < WATCHDOG);
        std::thread::yield_now();
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_small_packet_is_one_work_request_no_allocation_and_a_sixteenth_of_a_completion() {
    const PACKETS: u64 = 320;
    for mode in ALL {
        for (len, burst) in [(8, 1), (8, 16), (1024, 1)] {
            let (mut a, mut b, conn, _) = pair(mode);
            let (body, mut events) = (vec![1; len], Events::default());
            events.packets.reserve(64);
            let mut run = |a: &mut Side, packets| {
                (0..packets / burst)
                    .for_each(|_| round(a, &mut b, conn, &body, burst, &mut events));
            };
            let counts = |a: &Side| {
                let [requests, bells, completions] =
                    ["work_requests", "doorbells", "send_completions"].map(|name| a.count(name));
                [requests, bells, completions, ALLOCATIONS.get()]
            };
            run(&mut a, 48);
            let before = counts(&a);
            run(&mut a, PACKETS as usize);
            let after = counts(&a);
            let [requests, bells, completions, allocations] =
                std::array::from_fn(|at| after[at] - before[at]);
            println!(
                "{mode:?}, {PACKETS} packets of {len} B, {burst} at a time: {requests} work requests, \
                 {bells} doorbells, {completions} send completions, {allocations} allocations"
            );
            assert_eq!((requests, allocations), (PACKETS, 0));
            assert!(completions <= PACKETS / 16 && bells <= 2 * PACKETS / burst as u64);
        }
    }
}

/// Counts instructions with the processor's trap flag.
#[cfg(target_arch = "x86_64")]
mod stepping {
    use std::{
        arch::asm,
        ffi::{c_int, c_void},
        sync::atomic::{AtomicU64, Ordering::Relaxed},
    };

    use super::*;

    static STEPS: AtomicU64 = AtomicU64::new(0);

    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }

    extern "C" fn step(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
        // SAFETY: the kernel passes the interrupted context.
        let registers = unsafe { &(*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs };
        let ours = (&raw const __executable_start).addr()..(&raw const etext).addr();
        STEPS.fetch_add(
            ours.contains(&(registers[libc::REG_RIP as usize] as usize)).into(),
            Relaxed,
        );
    }

    /// How many instructions `work` runs outside libibverbs, the C library and the kernel.
    fn instructions(work: impl FnOnce()) -> u64 {
        let before = STEPS.load(Relaxed);
        // SAFETY: the handler only counts, and the assembly changes nothing but the trap flag.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            (action.sa_sigaction, action.sa_flags) = (step as *const () as usize, libc::SA_SIGINFO);
            libc::sigaction(libc::SIGTRAP, &action, std::ptr::null_mut());
            asm!("pushfq", "bts qword ptr [rsp], 8", "popfq");
            work();
            asm!("pushfq", "btr qword ptr [rsp], 8", "popfq");
        }
        STEPS.load(Relaxed) - before
    }

    #[test]
    #[ignore = "needs the Soft-RoCE guest"]
    fn the_providers_own_instructions_per_packet_are_few() {
        for mode in ALL {
            for burst in [1, 16] {
                let (mut a, mut b, conn, _) = pair(mode);
                let mut events = Events::default();
                round(&mut a, &mut b, conn, &[0; 8], 16, &mut events);
                let (rounds, mut sending, mut receiving) = (20 / burst * 2, 0, 0);
                for _ in 0..rounds {
                    sending += instructions(|| {
                        (0..burst).for_each(|_| assert!(a.endpoint.send(conn, &[0; 8], &[])));
                        a.endpoint.poll(&mut events);
                    });
                    // So that one poll finds them all. It also posts the last round's buffers.
                    std::thread::sleep(Duration::from_millis(5 * burst));
                    receiving += instructions(|| b.endpoint.poll(&mut events));
                }
                let idle = instructions(|| a.endpoint.poll(&mut events));
                let [sending, receiving] = [sending, receiving].map(|sum| sum / (rounds * burst));
                println!(
                    "{mode:?}, {burst} at a time: {sending} instructions to send and poll, \
                     {receiving} to receive, {idle} for one more poll"
                );
                assert!(sending > 0 && sending + receiving < 3000);
            }
        }
    }
}
