//! Asynchronous events. A device has one stream of them, so whichever endpoint reads an event
//! passes it to the one that it concerns.

use std::{
    ffi::c_void,
    io,
    mem::{self, MaybeUninit},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
};

use rustix::event::{EventfdFlags, eventfd};
use weft_core::{Error, Result};

use super::{
    device::{Device, lock},
    sys::{self, ibv_event_type::*},
};

#[derive(Clone, Copy, Debug)]
pub(super) enum Event {
    /// The shared receive queue fell below its limit, which is now disarmed.
    RunningLow,
    /// The queue pair of this number will take no more from the shared receive queue.
    Drained(u32),
    /// The queue pair of this number went into the error state.
    Broken(u32),
    /// A completion queue or the shared receive queue is unusable.
    Ruined,
}

pub(super) struct Inbox {
    events: Mutex<Vec<Event>>,
    bell: OwnedFd,
}

impl Inbox {
    pub fn wake(&self) {
        // It fails only when the count is full, and then it is readable already.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

/// One endpoint's share of a device's events.
pub(super) struct Subscription {
    pub device: Arc<Device>,
    inbox: Arc<Inbox>,
    slot: usize,
}

impl Subscription {
    pub fn new(device: Arc<Device>) -> Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| Error::os("creating an eventfd", cause))?;
        let inbox = Arc::new(Inbox { events: Mutex::default(), bell });
        let slot = lock(&device.inboxes).insert(inbox.clone());
        Ok(Self { device, inbox, slot })
    }

    /// What to make queues with, so that their events come here. They must be dropped before this.
    pub fn context(&self) -> *mut c_void {
        std::ptr::without_provenance_mut(self.slot)
    }

    /// One of these is readable when there is something to take, or the device is lost.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.inbox.bell.as_fd(), self.device.async_fd()]
    }

    pub fn take(&self) -> Vec<Event> {
        dispatch(&self.device);
        let mut events = lock(&self.inbox.events);
        if !events.is_empty() {
            let _ = rustix::io::read(&self.inbox.bell, &mut [0; 8]);
        }
        mem::take(&mut events)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if self.device.maker().is_us() {
            lock(&self.device.inboxes).remove(self.slot);
        }
    }
}

/// Moves all that the device has reported into the inboxes.
pub(super) fn dispatch(device: &Device) {
    while device.is_live() {
        // Never read as a whole: a newer kernel may report a type that the binding's enum lacks.
        let mut event = MaybeUninit::<sys::ibv_async_event>::zeroed();
        let event = event.as_mut_ptr();
        // SAFETY: the context is open, and `event` is writable.
        match sys::status(unsafe { sys::ibv_get_async_event(device.context(), event) }) {
            Ok(()) => {}
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
            Err(_) => return device.lose(),
        }
        // SAFETY: the event was just filled in, and is not yet acknowledged.
        if let Some((context, news)) = unsafe { interpret(device, event) } {
            let inboxes = lock(&device.inboxes);
            if let Some(inbox) = inboxes.get(context.addr()) {
                // The bell rings under the lock, so it is readable exactly while there are events.
                let mut events = lock(&inbox.events);
                events.push(news);
                inbox.wake();
            }
        }
        // SAFETY: each event is acknowledged once.
        unsafe { sys::ibv_ack_async_event(event) };
    }
}

/// # Safety
/// `event` is filled in and unacknowledged, which holds up the destruction of what it names.
unsafe fn interpret(
    device: &Device,
    event: *const sys::ibv_async_event,
) -> Option<(*mut c_void, Event)> {
    // SAFETY: the caller's promise. The type says which member of the union is set.
    unsafe {
        let (kind, about) = (*(&raw const (*event).event_type).cast::<u32>(), &(*event).element);
        let is = |wanted: sys::ibv_event_type| kind == wanted as u32;
        if is(IBV_EVENT_SRQ_LIMIT_REACHED) {
            Some(((*about.srq).srq_context, Event::RunningLow))
        } else if is(IBV_EVENT_SRQ_ERR) {
            Some(((*about.srq).srq_context, Event::Ruined))
        } else if is(IBV_EVENT_CQ_ERR) {
            Some(((*about.cq).cq_context, Event::Ruined))
        } else if is(IBV_EVENT_QP_LAST_WQE_REACHED) {
            device.announces_drains.store(true, Relaxed);
            Some(((*about.qp).qp_context, Event::Drained((*about.qp).qp_num)))
        } else if is(IBV_EVENT_QP_FATAL) || is(IBV_EVENT_QP_REQ_ERR) || is(IBV_EVENT_QP_ACCESS_ERR)
        {
            Some(((*about.qp).qp_context, Event::Broken((*about.qp).qp_num)))
        } else {
            // Port events need nothing: retries ride out a flap, and each offer asks the port anew.
            if is(IBV_EVENT_DEVICE_FATAL) {
                device.lose();
            }
            None
        }
    }
}
