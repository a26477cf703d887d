//! Flow control: a sender spends credit for each message, and the receiver's budget backs all credit.
//!
//! No peer is granted more while it holds as much as is still free, so each leaves room for the next.

use crate::{
    Engine,
    engine::{Checked, Violation},
    peer::Peer,
    wire::Frame,
};

/// What a stored message costs beyond its payload: its node, and its entries in the indexes.
pub(crate) const OVERHEAD: usize = 256;
const FIRST_WINDOW: usize = 1 << 20;
const LAST_WINDOW: usize = 4 << 20;

/// The endpoint's budget.
pub(crate) struct Pool {
    budget: usize,
    /// Credit that senders have not spent.
    granted: usize,
    stored: usize,
    /// A sender is blocked although it has less than its share.
    starved: bool,
}

impl Pool {
    pub fn new(budget: usize) -> Self {
        Self { budget, granted: 0, stored: 0, starved: false }
    }

    pub fn stored(&self) -> usize {
        self.stored
    }

    fn free(&self) -> usize {
        self.budget.saturating_sub(self.granted + self.stored)
    }

    /// Uses up `cost` of a sender's credit, which has that much.
    #[inline(always)]
    pub fn spend(&mut self, account: &mut Account, cost: usize) {
        account.granted -= cost;
        self.granted -= cost;
    }

    pub fn eager_limit(&self) -> usize {
        (self.budget / 8).saturating_sub(OVERHEAD)
    }
}

/// The receiver's record of one sender.
#[derive(Default)]
pub(crate) struct Account {
    pub granted: usize,
    pub stored: usize,
    /// How much the sender should have in hand. It is topped up at half.
    window: usize,
    /// What a blocked sender waits for.
    need: Option<usize>,
    reclaiming: bool,
}

impl Account {
    pub fn is_blocked(&self) -> bool {
        self.need.is_some()
    }

    #[inline(always)]
    pub fn is_low(&self) -> bool {
        self.granted < self.window / 2 || self.is_blocked()
    }
}

/// The sender's side.
#[derive(Default)]
pub(crate) struct Purse {
    pub credit: usize,
    /// What the receiver has been told since its last grant: blocked, and whether holding messages.
    pub told: Option<bool>,
}

impl Engine {
    pub(crate) fn open_account(&mut self, p: usize) {
        // However many peers join and stay idle, a quarter of the budget is left for the busy ones.
        let spare = self.pool.free().saturating_sub(self.pool.budget / 4);
        self.peers[p].account.window = FIRST_WINDOW.min(spare / 48).max(4 * OVERHEAD);
        self.top_up(p);
        if self.peers[p].account.granted == 0 {
            // The sender says what it needs only after a first grant.
            self.tell(p, Frame::Grant { bytes: 0 });
        }
    }

    pub(crate) fn close_account(&mut self, peer: &Peer) {
        self.pool.granted -= peer.account.granted;
    }

    /// A message that costs `cost` has come. [`refill`](Self::refill) follows, once it is placed.
    #[inline(always)]
    pub(crate) fn spend(&mut self, p: usize, cost: usize) -> Checked {
        let account = &mut self.peers[p].account;
        if cost > account.granted {
            return Err(Violation("sent more than its credit"));
        }
        self.pool.spend(account, cost);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn refill(&mut self, p: usize) {
        if self.peers[p].account.is_low() {
            self.top_up(p);
        }
    }

    pub(crate) fn charge(&mut self, p: Option<usize>, cost: usize) {
        self.pool.stored += cost;
        if let Some(p) = p {
            self.peers[p].account.stored += cost;
        }
    }

    /// Frees what a stored message cost. Its sender may have left.
    pub(crate) fn discharge(&mut self, p: Option<usize>, cost: usize) {
        self.pool.stored -= cost;
        if let Some(p) = p {
            self.peers[p].account.stored -= cost;
            self.refill(p);
        }
    }

    /// Whether `len` more bytes of `p` can be stored without credit, and still leave room for others.
    pub(crate) fn can_absorb(&self, p: usize, len: usize) -> bool {
        let stored = self.peers[p].account.stored;
        self.pool.free().checked_sub(len).is_some_and(|left| (stored + len) / 3 <= left)
    }

    #[inline(never)]
    pub(crate) fn top_up(&mut self, p: usize) {
        let share = self.share();
        let (pool, account) = (&mut self.pool, &mut self.peers[p].account);
        let need = account.need.unwrap_or(0);
        let holds = account.granted + account.stored;
        let wanted = account.window.max(need).saturating_sub(account.granted);
        let bytes = wanted.min(pool.free().saturating_sub(holds) / 2);
        // Crumbs would cost a frame for each message.
        if bytes == 0 || account.granted + bytes < need || bytes < wanted.min(holds / 8) {
            pool.starved |= account.need.is_some() && account.stored < share;
            return;
        }
        if account.granted > 0 || account.need.is_some() {
            account.window =
                account.window.max((2 * account.window).min(LAST_WINDOW).min(pool.budget / 16));
        }
        account.granted += bytes;
        pool.granted += bytes;
        account.need = None;
        self.set_holding(p, false);
        self.tell(p, Frame::Grant { bytes });
    }

    /// What each peer may keep in hand when credit is short.
    fn share(&self) -> usize {
        self.pool.budget / (2 * self.peers.len() + 2)
    }

    pub(crate) fn on_blocked(&mut self, p: usize, need: usize, holding: bool) {
        let account = &mut self.peers[p].account;
        // Otherwise a grant is on its way, after which the sender would speak again.
        if need > account.granted {
            account.need = Some(need);
            self.top_up(p);
        }
        if self.peers[p].account.is_blocked() {
            self.watch(p);
            if holding {
                self.set_holding(p, true);
            }
        }
    }

    /// Asks for the credit of idle peers back, if another is starved.
    pub(crate) fn reclaim_credit(&mut self) {
        if !std::mem::take(&mut self.pool.starved) {
            return;
        }
        let keep = self.share();
        let rich = self
            .peers
            .iter()
            .filter(|(_, peer)| peer.account.granted > keep && !peer.account.reclaiming);
        let rich: Vec<usize> =
            rich.filter(|(_, peer)| !peer.account.is_blocked()).map(|(p, _)| p).collect();
        for p in rich {
            let account = &mut self.peers[p].account;
            (account.reclaiming, account.window) = (true, keep);
            self.tell(p, Frame::Reclaim { keep });
        }
    }

    pub(crate) fn on_release(&mut self, p: usize, bytes: usize) -> Checked {
        self.peers[p].account.reclaiming = false;
        self.spend(p, bytes)
    }

    pub(crate) fn on_reclaim(&mut self, p: usize, keep: usize) {
        let purse = &mut self.peers[p].purse;
        let bytes = purse.credit.saturating_sub(keep);
        purse.credit -= bytes;
        self.tell(p, Frame::Release { bytes });
    }

    pub(crate) fn on_grant(&mut self, p: usize, bytes: usize) {
        let peer = &mut *self.peers[p];
        peer.purse.credit = peer.purse.credit.saturating_add(bytes);
        peer.purse.told = None;
        self.news |= std::mem::take(&mut peer.wants_credit);
        self.release_held(p);
    }

    /// Tells the receiver that this side is short of `need`, unless it knows.
    pub(crate) fn report_blocked(&mut self, p: usize, need: usize, holding: bool) {
        let peer = &mut *self.peers[p];
        if peer.has_joined() && peer.purse.told < Some(holding) {
            peer.purse.told = Some(holding);
            self.tell(p, Frame::Blocked { need, holding });
        }
    }
}
