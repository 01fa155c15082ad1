//! Divides an edge's memory limit, and decides who must wait when memory is short.
//!
//! A message is charged before its body is read, and until its last copy is dropped. The more a connection
//! holds, the sooner it waits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use bytes::Bytes;

/// What the program needs with no client.
const PROGRAM_BYTES: usize = 32 << 20;
/// What is set aside for each client's session, buffers and allowance, and for what the kernel holds when it stalls.
const CLIENT_BYTES: usize = 216 << 10;
/// A connection may always hold this much, so that small messages never wait for another client.
const ALLOWANCE: usize = 16 << 10;
/// A connection that holds at most this fraction of a pool is light.
const LIGHT_DIVISOR: usize = 256;

/// An edge's memory limit, divided by use.
///
/// Publishes and deliveries have a pool each. Blocked publishers must leave room for the consumers, since
/// only those can clear a broker's alarm.
#[derive(Clone, Debug)]
pub struct MemoryBudget {
    /// For what clients send.
    pub publishes: MemoryPool,
    /// For what brokers send.
    pub deliveries: MemoryPool,
    /// For the requests and answers of the management API.
    pub management: MemoryPool,
    /// For the sockets that get a large receive buffer. With `None`, the kernel sizes every socket's buffers.
    pub large_sockets: Option<MemoryPool>,
    /// How many clients fit.
    pub max_clients: usize,
}

impl MemoryBudget {
    /// The smallest limit, in bytes.
    pub const LEAST: usize = 64 << 20;

    /// Divides `limit` bytes.
    pub fn new(limit: usize) -> Self {
        let percent = (limit.max(Self::LEAST) - PROGRAM_BYTES) / 100;
        Self {
            publishes: MemoryPool::new(15 * percent),
            deliveries: MemoryPool::new(15 * percent),
            management: MemoryPool::new(7 * percent),
            large_sockets: Some(MemoryPool::new(3 * percent)),
            max_clients: 60 * percent / CLIENT_BYTES,
        }
    }
}

/// Memory that many connections share, each through an [`Account`].
#[derive(Clone, Debug)]
pub struct MemoryPool {
    limit: usize,
    used: Arc<AtomicUsize>,
    /// The size of one waiting message, which all others must leave room for. Without that, smaller ones would take
    /// each byte that is freed.
    claimed: Arc<AtomicUsize>,
}

impl MemoryPool {
    /// Creates a pool of `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self { limit, used: Arc::default(), claimed: Arc::default() }
    }

    /// Opens an account for one connection.
    pub fn account(&self) -> Account {
        let (held, has_claim) = Default::default();
        Account(Arc::new(Holder { pool: self.clone(), held, has_claim }))
    }

    /// Returns the pool's size in bytes.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Returns how many bytes are charged.
    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }
}

#[derive(Debug)]
struct Holder {
    pool: MemoryPool,
    held: AtomicUsize,
    /// Whether the pool's `claimed` is this connection's.
    has_claim: AtomicBool,
}

impl Holder {
    fn end_claim(&self) {
        if self.has_claim.load(Ordering::Relaxed) && self.has_claim.swap(false, Ordering::Relaxed) {
            self.pool.claimed.store(0, Ordering::Relaxed);
        }
    }

    /// Returns how full the pool may be after this connection has taken `bytes`.
    fn ceiling(&self, bytes: usize) -> usize {
        let (held, limit) = (self.held.load(Ordering::Relaxed), self.pool.limit);
        let claimed = match self.has_claim.load(Ordering::Relaxed) {
            true => 0,
            false => self.pool.claimed.load(Ordering::Relaxed),
        };
        match held + bytes {
            ..=ALLOWANCE => usize::MAX,
            total if total <= limit / LIGHT_DIVISOR => limit,
            _ if held <= ALLOWANCE => limit / 4 * 3 - claimed,
            _ => (limit / 2).min(limit / 4 * 3 - claimed),
        }
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.end_claim();
    }
}

/// What one connection holds of a pool.
#[derive(Clone, Debug)]
pub struct Account(Arc<Holder>);

/// Why memory cannot be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// There may be room later.
    Wait,
    /// No single charge may be above this many bytes.
    TooLarge(usize),
}

impl Account {
    /// Takes `bytes` if the connection's share allows it.
    pub fn charge(&self, bytes: usize) -> Result<Charge, Shortage> {
        let Holder { pool, held, has_claim } = &*self.0;
        let result = self.charge_up_to(bytes, self.0.ceiling(bytes));
        if !matches!(result, Err(Shortage::Wait)) {
            self.0.end_claim();
        } else if held.load(Ordering::Relaxed) <= ALLOWANCE
            && pool.claimed.compare_exchange(0, bytes, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        {
            has_claim.store(true, Ordering::Relaxed);
        }
        result
    }

    /// Takes `bytes` if the pool has them at all. It is for a connection that frees nothing until it has read
    /// more, and so must not wait.
    pub fn charge_urgently(&self, bytes: usize) -> Result<Charge, Shortage> {
        self.charge_up_to(bytes, self.0.ceiling(bytes).max(self.0.pool.limit))
    }

    /// Takes `bytes` however full the pool is. It is for memory that something else has limited.
    pub fn charge_anyway(&self, bytes: usize) -> Charge {
        self.0.pool.used.fetch_add(bytes, Ordering::Relaxed);
        self.hold(bytes)
    }

    fn charge_up_to(&self, bytes: usize, ceiling: usize) -> Result<Charge, Shortage> {
        let pool = &self.0.pool;
        if bytes > pool.limit / 2 {
            return Err(Shortage::TooLarge(pool.limit / 2));
        }
        let add = |used: usize| used.checked_add(bytes).filter(|total| *total <= ceiling);
        let added = pool.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add);
        added.map(|_| self.hold(bytes)).map_err(|_| Shortage::Wait)
    }

    fn hold(&self, bytes: usize) -> Charge {
        self.0.held.fetch_add(bytes, Ordering::Relaxed);
        Charge { account: self.clone(), bytes }
    }
}

/// Bytes that are taken from a pool until this value is dropped.
#[derive(Debug)]
pub struct Charge {
    account: Account,
    bytes: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.0.held.fetch_sub(self.bytes, Ordering::Relaxed);
        self.account.0.pool.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Charge {
    /// Ties the charge to `buffer`. It ends when the last slice of the result is dropped.
    pub fn cover(self, buffer: Vec<u8>) -> Bytes {
        struct Covered {
            buffer: Vec<u8>,
            _charge: Charge,
        }
        impl AsRef<[u8]> for Covered {
            fn as_ref(&self) -> &[u8] {
                &self.buffer
            }
        }
        Bytes::from_owner(Covered { buffer, _charge: self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn the_heaviest_wait_first_and_small_messages_never() {
        let pool = MemoryPool::new(64 * MIB);
        let heavy = pool.account();
        let mut held = Vec::from_iter(std::iter::from_fn(|| heavy.charge(MIB).ok()));
        assert_eq!(pool.used(), 32 * MIB);
        held.extend(std::iter::from_fn(|| pool.account().charge(MIB).ok()));
        assert_eq!(pool.used(), 48 * MIB);
        held.extend(std::iter::from_fn(|| pool.account().charge(MIB / 4).ok()));
        assert_eq!(pool.used(), 64 * MIB);
        assert_eq!(heavy.charge_urgently(1).err(), Some(Shortage::Wait));
        assert!(pool.account().charge(ALLOWANCE).is_ok());
        drop(held);
        assert_eq!(pool.used(), 0);
        assert_eq!(heavy.charge(33 * MIB).err(), Some(Shortage::TooLarge(32 * MIB)));
    }

    #[test]
    fn smaller_messages_leave_room_for_a_large_one_until_it_is_served_or_gone() {
        let pool = MemoryPool::new(64 * MIB);
        let fill = || Vec::from_iter(std::iter::from_fn(|| pool.account().charge(MIB).ok()));
        let (mut small, large) = (fill(), pool.account());
        assert_eq!(large.charge(30 * MIB).err(), Some(Shortage::Wait));
        small.truncate(10);
        small.extend(fill());
        assert_eq!(small.len(), 18);
        let served = large.charge(30 * MIB).unwrap();

        let gone = pool.account();
        assert_eq!(gone.charge(30 * MIB).err(), Some(Shortage::Wait));
        drop((served, gone));
        assert_eq!(fill().len(), 30);
    }

    #[test]
    fn a_charge_lasts_as_long_as_any_slice_of_its_buffer() {
        let pool = MemoryPool::new(MIB);
        let slice = pool.account().charge(100).unwrap().cover(vec![7; 10]).slice(9..);
        assert_eq!((pool.used(), &slice[..]), (100, &[7][..]));
        drop(slice);
        assert_eq!(pool.used(), 0);
    }
}
