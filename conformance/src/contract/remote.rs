//! Reading, writing and mapping a peer's memory.

use weft_core::{Access, Capabilities, ErrorKind, RemoteSpan, Result, Token};

use super::rig::{Block, End, Rig};
use crate::{
    harness::{Context, Outcome, cases, skip},
    pattern::{self, around},
};

cases![
    a_read_copies_exactly_its_range,
    a_write_has_landed_in_exactly_its_range_once_done,
    writes_land_in_order,
    a_read_fails_once_the_owner_has_closed,
    a_closed_reader_leaves_its_memory_alone,
    no_write_lands_behind_a_fence,
    a_dropped_region_ends_access,
    a_region_gives_no_right_beyond_its_own,
    allocated_memory_is_shared_by_mapping,
];

const READ: Capabilities = Capabilities::READ;
const WRITE: Capabilities = Capabilities::WRITE;

/// Memory at `a`, and memory that `b` has exported to it.
struct Exported {
    rig: Rig,
    near: Block,
    far: Block,
    remote: RemoteSpan,
    len: usize,
}

impl Exported {
    /// Skips the case if the host forbids the operation, which must leave the connection usable.
    fn new(cx: &Context, operation: Capabilities) -> Outcome<Self> {
        cx.needs(operation)?;
        let mut rig = Rig::new(cx)?;
        let len = cx.info.limits.transfer.min(1 << 20) + 64;
        let access = match operation {
            READ => Access::REMOTE_READ,
            _ => Access::REMOTE_WRITE | Access::LOCAL_WRITE,
        };
        let (near, far) = rig.blocks(len, Access::LOCAL_WRITE, access)?;
        // SAFETY: the block is never freed.
        let remote = unsafe { rig.b.raw.export(rig.ba, far.span(0, len), access) }?;
        let mut this = Self { rig, near, far, remote, len };
        match this.post(operation, 0, 0, 1) {
            Ok(token) => this.finish(token)?,
            Err(error) if matches!(error.kind(), ErrorKind::Denied | ErrorKind::Unsupported) => {
                this.rig.round_trip((this.rig.ab, this.rig.ba));
                return skip(error.to_string());
            }
            Err(error) => return Err(error.into()),
        }
        Ok(this)
    }

    fn post(&mut self, which: Capabilities, near: usize, far: usize, len: usize) -> Result<Token> {
        let (conn, span, remote) = (self.rig.ab, self.near.span(near, len), self.remote);
        // SAFETY: neither block is ever freed, and both ranges are within them.
        self.rig.post(conn, |raw, token| unsafe {
            match which {
                READ => raw.read(conn, span, remote.at(far as u64), token),
                _ => raw.write(conn, span, remote.at(far as u64), token),
            }
        })
    }

    fn finish(&mut self, token: Token) -> Result<()> {
        self.rig.finish(self.rig.ab, token).map(drop)
    }

    fn run(&mut self, which: Capabilities, near: usize, far: usize, len: usize) -> Result<()> {
        let token = self.post(which, near, far, len)?;
        self.finish(token)
    }

    /// Closes `a`'s end of the connection, or drops `a`.
    fn end(&mut self, by_drop: bool) -> Result<()> {
        match by_drop {
            true => self.rig.a = End::new(&*self.rig.domains[0])?,
            false => self.rig.a.close(self.rig.ab),
        }
        Ok(())
    }
}

fn copies_exactly_its_range(cx: &Context, which: Capabilities) -> Outcome {
    let mut both = Exported::new(cx, which)?;
    let most = both.len - 64;
    for len in around(&[1, 8, 64, cx.info.limits.inline, 4096, 65_536, most], 1, most) {
        cx.step(format_args!("{len} bytes"));
        let (near, far) = (len % 13, len % 29);
        let ends = |both: &'_ Exported, near: usize, far: usize| match which {
            READ => (both.far.get(far, len), both.near.get(0, len + 64), near),
            _ => (both.near.get(near, len), both.far.get(0, len + 64), far),
        };
        both.near.set(0, &pattern::make(len as u64, len + 64));
        both.far.set(0, &pattern::make(len as u64 + 77, len + 64));
        let (source, mut expected, at) = ends(&both, near, far);
        expected[at..at + len].copy_from_slice(&source);
        both.run(which, near, far, len)?;
        assert!(ends(&both, near, far) == (source, expected, at), "the wrong bytes changed");
    }
    both.rig.settle();
    Ok(())
}

fn a_read_copies_exactly_its_range(cx: &Context) -> Outcome {
    copies_exactly_its_range(cx, READ)
}

fn a_write_has_landed_in_exactly_its_range_once_done(cx: &Context) -> Outcome {
    copies_exactly_its_range(cx, WRITE)
}

fn writes_land_in_order(cx: &Context) -> Outcome {
    let mut both = Exported::new(cx, WRITE)?;
    let source = pattern::make(1, both.len);
    both.near.set(0, &source);
    let (mut expected, mut tokens) = (vec![0; both.len], Vec::new());
    for at in 0..400 {
        let len = (both.len - 464).min(if at % 7 == 0 { 20_000 - at * 40 } else { 400 - at });
        expected[..len].copy_from_slice(&source[at..at + len]);
        tokens.push(both.post(WRITE, at, 0, len)?);
    }
    tokens.into_iter().try_for_each(|token| both.finish(token))?;
    assert!(both.far.get(0, both.len) == expected, "a write overtook an earlier one");
    Ok(())
}

fn a_read_fails_once_the_owner_has_closed(cx: &Context) -> Outcome {
    for by_drop in [false, true] {
        let mut both = Exported::new(cx, READ)?;
        let overlapping = both.post(READ, 0, 0, both.len - 64)?;
        both.rig.turn();
        both.end(by_drop)?;
        both.rig.turn();
        both.far.set(0, &vec![0xee; both.len]);
        if both.finish(overlapping).is_ok() {
            assert!(!both.near.get(0, both.len).contains(&0xee), "a read saw reused memory");
            assert!(both.run(READ, 0, 0, 64).is_err(), "a read succeeded after the close");
        }
    }
    Ok(())
}

fn a_closed_reader_leaves_its_memory_alone(cx: &Context) -> Outcome {
    for by_drop in [false, true] {
        let mut both = Exported::new(cx, READ)?;
        for _ in 0..4 {
            both.post(READ, 0, 0, both.len - 64)?;
        }
        both.end(by_drop)?;
        both.near.set(0, &pattern::make(9, both.len));
        both.rig.settle();
        pattern::check(9, &both.near.get(0, both.len));
    }
    Ok(())
}

fn no_write_lands_behind_a_fence(cx: &Context) -> Outcome {
    cx.needs(Capabilities::FENCE)?;
    for by_drop in [false, true] {
        let mut both = Exported::new(cx, WRITE)?;
        both.post(WRITE, 0, 0, both.len - 64)?;
        both.rig.turn();
        both.end(by_drop)?;
        both.rig.turn();
        both.far.set(0, &pattern::make(9, both.len));
        assert!(both.run(WRITE, 0, 0, 64).is_err(), "a write succeeded behind the fence");
        both.rig.settle();
        pattern::check(9, &both.far.get(0, both.len));
    }
    Ok(())
}

fn a_dropped_region_ends_access(cx: &Context) -> Outcome {
    cx.needs(Capabilities::REGISTRATION)?;
    let which = if cx.has(WRITE) { WRITE } else { READ };
    let mut both = Exported::new(cx, which)?;
    both.far.region = None;
    both.near.set(0, &[1; 64]);
    assert!(both.run(which, 0, 0, 64).is_err(), "a key outlived its region");
    assert_eq!((both.near.get(0, 64), both.far.get(0, 64)), (vec![1; 64], vec![0; 64]));
    Ok(())
}

fn a_region_gives_no_right_beyond_its_own(cx: &Context) -> Outcome {
    cx.needs(Capabilities::REGISTRATION | WRITE)?;
    let mut both = Exported::new(cx, READ)?;
    both.near.set(0, &[1; 64]);
    assert!(both.run(WRITE, 0, 0, 64).is_err(), "a region for reading was written");
    assert_eq!(both.far.get(0, 64), [0; 64]);
    Ok(())
}

fn allocated_memory_is_shared_by_mapping(cx: &Context) -> Outcome {
    cx.needs(Capabilities::MAP)?;
    let mut rig = Rig::new(cx)?;
    let mut views = Vec::new();
    for len in [1, 5000, 3 << 20] {
        let block = Block::new(&*rig.domains[1], rig.domains[1].allocate(len + 9)?, Access::all())?;
        // SAFETY: the block is never freed.
        let remote = unsafe { rig.b.raw.export(rig.ba, block.span(2, len + 7), Access::all()) }?;
        assert!(remote.mapped, "allocated memory cannot be mapped");
        // In use, a remote span travels in a packet.
        rig.round_trip((rig.ab, rig.ba));
        let view = rig.a.raw.map(rig.ab, remote.at(7), len).expect("a mapping");
        assert!(rig.a.raw.map(rig.ab, remote, 1 << 46).is_none(), "mapped beyond the memory");
        views.push((block, std::ptr::NonNull::slice_from_raw_parts(view, len)));
    }
    for (block, mut view) in views {
        block.set(9, &pattern::make(1, view.len()));
        // SAFETY: the connection is open, and nothing else uses the bytes during either borrow.
        unsafe {
            pattern::check(1, view.as_ref());
            pattern::fill(2, view.as_mut());
        }
        pattern::check(2, &block.get(9, view.len()));
        assert_eq!(block.get(0, 9), [0; 9]);
    }
    Ok(())
}
