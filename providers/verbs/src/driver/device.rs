//! An opened device: its context, its protection domain and all memory registered with it.

use std::{
    ffi::CStr,
    io,
    os::fd::BorrowedFd,
    path::PathBuf,
    ptr::NonNull,
    sync::{
        Arc, Mutex, MutexGuard, Once, PoisonError, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rustix::{io::Errno, process::Pid};
use slab::Slab;
use weft_core::{Access, Error, ErrorKind, MemoryRegion, Result};

use super::{
    events::Inbox,
    sys::{self, Plain},
};
use crate::{
    choice::{self, Flavour, Gid, Port, Wish},
    memlock,
};

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The process that made something. A forked child shares the kernel's objects with its parent,
/// so it must destroy none of them.
#[derive(Clone, Copy)]
pub(super) struct Maker(Pid);

impl Maker {
    pub fn new() -> Self {
        Self(rustix::process::getpid())
    }

    pub fn is_us(self) -> bool {
        self.0 == rustix::process::getpid()
    }
}

/// The failure of a call that pins about `bytes`, which blames the limit if that may be the cause.
pub(super) fn pin_error(doing: &str, bytes: usize, cause: io::Error) -> Error {
    match (Errno::from_io_error(&cause), memlock::rlimit()) {
        (Some(Errno::NOMEM | Errno::PERM), Some(limit)) => memlock::too_low(doing, bytes, limit),
        _ => Error::os(doing, cause),
    }
}

struct Context {
    raw: NonNull<sys::ibv_context>,
    name: String,
    attributes: sys::ibv_device_attr,
    maker: Maker,
}

impl Context {
    /// Opens each device that may be the one called `wanted`, and says why any did not open.
    fn open_all(wanted: Option<&str>) -> (Vec<Self>, Option<Error>) {
        let mut count = 0;
        // SAFETY: `count` is writable. Null means that libibverbs or the kernel's modules are absent.
        let Ok(list) = sys::made(unsafe { sys::ibv_get_device_list(&mut count) }) else {
            return (Vec::new(), None);
        };
        // SAFETY: the list has `count` entries until it is freed.
        let devices = unsafe { std::slice::from_raw_parts(list.as_ptr(), count as usize) };
        // SAFETY: a listed device has a terminated name.
        let name = |device: *mut sys::ibv_device| unsafe {
            CStr::from_ptr((*device).name.as_ptr()).to_string_lossy().into_owned()
        };
        let is_wanted = |device| wanted.is_some_and(|it| it.eq_ignore_ascii_case(&name(device)));
        // If none has the name, all are opened, so that the error can list their ports.
        let found = devices.iter().copied().any(is_wanted);
        let (mut opened, mut failure) = (Vec::new(), None);
        for &device in devices.iter().filter(|device| !found || is_wanted(**device)) {
            // SAFETY: the device is listed.
            match unsafe { Self::open(device, name(device)) } {
                Ok(context) => opened.push(context),
                Err(cause) => {
                    let doing = format!("opening {} through /dev/infiniband", name(device));
                    failure = Some(Error::os(doing, cause));
                }
            }
        }
        // SAFETY: opened devices stay valid without the list.
        unsafe { sys::ibv_free_device_list(list.as_ptr()) };
        (opened, failure)
    }

    /// # Safety
    /// `device` is in a list that has not been freed.
    unsafe fn open(device: *mut sys::ibv_device, name: String) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        let raw = sys::made(unsafe { sys::ibv_open_device(device) })?;
        let mut context = Self { raw, name, attributes: Plain::zero(), maker: Maker::new() };
        // SAFETY: the context is open.
        sys::status(unsafe { sys::ibv_query_device(raw.as_ptr(), &mut context.attributes) })?;
        rustix::io::ioctl_fionbio(context.async_fd(), true)?;
        Ok(context)
    }

    fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context owns this descriptor until it is closed.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).async_fd) }
    }

    fn listing(&self) -> &sys::ibv_device {
        // SAFETY: an open context keeps its device, which never changes.
        unsafe { &*(*self.raw.as_ptr()).device }
    }

    /// The ports as they are now, and the largest message that all of them carry.
    fn ports(&self) -> io::Result<(Vec<Port>, usize)> {
        let mut all = Vec::new();
        for number in 1..=self.attributes.phys_port_cnt {
            let mut port = sys::ibv_port_attr::zero();
            // SAFETY: the context is open.
            sys::status(unsafe { sys::query_port(self.raw.as_ptr(), number, &mut port) })?;
            all.push((number, port));
        }
        let size = size_of::<sys::GidEntry>();
        let slots: usize = all.iter().map(|(_, port)| port.gid_tbl_len as usize).sum();
        // libibverbs refuses a table of 64 KiB, and only the entries in use need room.
        let capacity = slots.min(usize::from(u16::MAX) / size);
        let mut table = vec![sys::GidEntry::default(); capacity];
        // SAFETY: the table has room for `capacity` entries of that size.
        let found = unsafe {
            sys::query_gid_table(self.raw.as_ptr(), table.as_mut_ptr(), capacity, 0, size)
        };
        table.truncate(found.try_into().map_err(|_| io::Error::from_raw_os_error(-found as i32))?);
        let gid = |entry: &sys::GidEntry| {
            let flavour = match entry.kind {
                sys::GID_ROCE_V1 => Flavour::RoceV1,
                sys::GID_ROCE_V2 => Flavour::RoceV2,
                _ => Flavour::InfiniBand,
            };
            Some(Gid { index: entry.index.try_into().ok()?, flavour, raw: entry.raw.into() })
        };
        let describe = |(number, port): &(u8, sys::ibv_port_attr)| Port {
            device: self.name.clone(),
            number: *number,
            active: port.state == sys::ibv_port_state::IBV_PORT_ACTIVE,
            iwarp: self.listing().transport_type == sys::ibv_transport_type::IBV_TRANSPORT_IWARP,
            lid: if port.link_layer == sys::LINK_ETHERNET { 0 } else { port.lid },
            needs_grh: port.flags & sys::PORT_NEEDS_GRH != 0,
            mtu: 128 << port.active_mtu.clamp(1, 5),
            megabits: megabits(port.active_width, port.active_speed),
            gids: table.iter().filter(|it| it.port == u32::from(*number)).filter_map(gid).collect(),
        };
        let largest = all.iter().map(|(_, port)| port.max_msg_sz as usize).min().unwrap_or(0);
        Ok((all.iter().map(describe).collect(), largest))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.maker.is_us() {
            // SAFETY: everything made on the context keeps it alive, so nothing is left.
            unsafe { sys::ibv_close_device(self.raw.as_ptr()) };
        }
    }
}

/// A link's rate, from the one-bit codes for its width and for the speed of each strand.
fn megabits(width: u8, speed: u8) -> u32 {
    let decode = |code: u8, table: &[u32]| *table.get(code.trailing_zeros() as usize).unwrap_or(&1);
    decode(width, &[1, 4, 8, 12, 2])
        * decode(speed, &[2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000])
}

/// Before Linux 5.12 a fork would move the parent off its pinned pages, unless they are kept out of
/// the child. That also takes their neighbours from the child, so it is a last resort.
fn prepare_for_fork() {
    static ONCE: Once = Once::new();
    // SAFETY: `ibv_fork_init` takes no lock, so it runs once, and before we register any memory.
    ONCE.call_once(|| unsafe {
        if sys::ibv_is_fork_initialized() != sys::IBV_FORK_UNNEEDED && sys::ibv_fork_init() != 0 {
            tracing::warn!("forking is unsafe for RDMA on this kernel; set RDMAV_FORK_SAFE=1");
        }
    });
}

pub(super) struct Device {
    pd: NonNull<sys::ibv_pd>,
    /// Kept here and not in each [`Region`], so that a lost device closes while regions remain.
    registrations: Mutex<Slab<NonNull<sys::ibv_mr>>>,
    pub inboxes: Mutex<Slab<Arc<Inbox>>>,
    live: Arc<AtomicBool>,
    /// Whether it has said that a stopped queue pair left the shared queue, and not failed to since.
    pub announces_drains: AtomicBool,
    /// The port in use, as it was at first.
    pub port: Port,
    pub largest_message: usize,
    context: Context,
}

// SAFETY: libibverbs is thread-safe, and we read only fields of its objects that never change.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// Opens the best device that `wish` allows.
    pub fn open(wish: &Wish) -> Result<Arc<Self>> {
        let (mut contexts, mut failure) = Context::open_all(wish.device.as_deref());
        let (mut ports, mut owners) = (Vec::new(), Vec::new());
        for (at, context) in contexts.iter().enumerate() {
            match context.ports() {
                Ok((own, largest)) => {
                    ports.extend(own);
                    owners.resize(ports.len(), (at, largest));
                }
                Err(cause) => failure = Some(Error::os(format!("asking {}", context.name), cause)),
            }
        }
        if ports.is_empty() {
            let absent = "no RDMA device was found; install libibverbs and the device's driver \
                          (Debian: ibverbs-providers), and give a container /dev/infiniband";
            return Err(failure.unwrap_or_else(|| Error::new(ErrorKind::Unsupported, absent)));
        }
        let best = choice::best_port(&ports, wish)?;
        prepare_for_fork();
        let (context, largest_message) = (contexts.swap_remove(owners[best].0), owners[best].1);
        // SAFETY: the context is open.
        let pd = sys::made(unsafe { sys::ibv_alloc_pd(context.raw.as_ptr()) })
            .map_err(|cause| Error::os("allocating a protection domain", cause))?;
        Ok(Arc::new(Self {
            pd,
            registrations: Mutex::default(),
            inboxes: Mutex::default(),
            live: Arc::new(AtomicBool::new(true)),
            announces_drains: AtomicBool::new(false),
            port: ports.swap_remove(best),
            largest_message,
            context,
        }))
    }

    pub fn context(&self) -> *mut sys::ibv_context {
        self.context.raw.as_ptr()
    }

    pub fn pd(&self) -> *mut sys::ibv_pd {
        self.pd.as_ptr()
    }

    pub fn attributes(&self) -> &sys::ibv_device_attr {
        &self.context.attributes
    }

    pub fn async_fd(&self) -> BorrowedFd<'_> {
        self.context.async_fd()
    }

    pub fn maker(&self) -> Maker {
        self.context.maker
    }

    #[inline]
    pub fn is_live(&self) -> bool {
        self.live.load(Relaxed)
    }

    /// Marks the device and its regions as lost, and wakes every endpoint on it.
    pub fn lose(&self) {
        if self.live.swap(false, Relaxed) {
            tracing::warn!(device = self.port.device, "the RDMA device failed or was removed");
            lock(&self.inboxes).iter().for_each(|(_, inbox)| inbox.wake());
        }
    }

    /// The port in use as it is now: links flap, and addresses come and go.
    pub fn current_port(&self) -> Result<Port> {
        let (mut ports, _) = self.context.ports().map_err(|cause| {
            if matches!(Errno::from_io_error(&cause), Some(Errno::IO | Errno::NODEV)) {
                self.lose();
            }
            Error::os(format!("asking {}", self.port), cause)
        })?;
        Ok(ports.swap_remove(usize::from(self.port.number) - 1))
    }

    /// Where the kernel lists the device for as long as it is not being removed.
    pub fn sysfs_path(&self) -> PathBuf {
        // SAFETY: a device has a terminated path.
        let path = unsafe { CStr::from_ptr(self.context.listing().dev_path.as_ptr()) };
        path.to_string_lossy().into_owned().into()
    }

    /// # Safety
    /// The range stays allocated until the region is dropped, and is writable if `access` writes.
    pub unsafe fn register(
        self: &Arc<Self>,
        range: NonNull<[u8]>,
        access: Access,
    ) -> Result<Region> {
        use sys::ibv_access_flags as Flags;
        let mut region =
            Region { device: Arc::downgrade(self), live: self.live.clone(), slot: None, key: 0 };
        if range.is_empty() {
            return Ok(region);
        }
        // A device refuses remote writing without local writing.
        let flags = [
            (Access::LOCAL_WRITE | Access::REMOTE_WRITE, Flags::IBV_ACCESS_LOCAL_WRITE),
            (Access::REMOTE_READ, Flags::IBV_ACCESS_REMOTE_READ),
            (Access::REMOTE_WRITE, Flags::IBV_ACCESS_REMOTE_WRITE),
        ];
        let flags = flags.iter().filter(|it| access.intersects(it.0)).map(|it| it.1.0).sum::<u32>();
        // SAFETY: the caller's promise.
        let mr =
            unsafe { sys::ibv_reg_mr(self.pd(), range.as_ptr().cast(), range.len(), flags as _) };
        let mr = sys::made(mr).map_err(|it| pin_error("registering memory", range.len(), it))?;
        // SAFETY: it was just made.
        let keys = unsafe { mr.as_ref() };
        region.key = u64::from(keys.rkey) << 32 | u64::from(keys.lkey);
        region.slot = Some(lock(&self.registrations).insert(mr));
        Ok(region)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.maker().is_us() {
            for mr in lock(&self.registrations).drain() {
                // SAFETY: each queue keeps the device alive, so none is left to use this.
                unsafe { sys::ibv_dereg_mr(mr.as_ptr()) };
            }
            // SAFETY: nothing is left in the protection domain.
            unsafe { sys::ibv_dealloc_pd(self.pd()) };
        }
    }
}

/// Registered memory. Its key is the remote key above the local one.
pub(super) struct Region {
    device: Weak<Device>,
    live: Arc<AtomicBool>,
    slot: Option<usize>,
    key: u64,
}

impl MemoryRegion for Region {
    fn key(&self) -> u64 {
        self.key
    }

    fn is_live(&self) -> bool {
        self.live.load(Relaxed)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let (Some(device), Some(slot)) = (self.device.upgrade(), self.slot) else { return };
        if device.maker().is_us() {
            let mr = lock(&device.registrations).remove(slot);
            // SAFETY: taking it from the list made this the only owner.
            unsafe { sys::ibv_dereg_mr(mr.as_ptr()) };
        }
    }
}
