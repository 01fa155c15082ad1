//! A session, driven as the relay drives it, and the faults around it.

use std::collections::BTreeSet;
use std::time::Duration;

use rand::prelude::*;
use tandem_edge::{Action, Course, ExchangeLinks, Frame, LegId, Place, Session, Split, Terms, Way};

use crate::broker::{Broker, Event, Link};
use crate::client::{Client, id};
use crate::methods::method;
use crate::{Verdict, ensure, variable};

const CLUSTERS: [&str; 2] = ["a", "b"];
pub(crate) const PATIENCE: Duration = Duration::from_millis(400);

/// A flaw in the model, which the checks must notice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sabotage {
    LoseMessages,
    CopyMessages,
    ForgeConfirms,
    ForgeLease,
    ForgeTags,
    WidenPrefetch,
}

pub(crate) struct World {
    pub(crate) rng: StdRng,
    pub(crate) session: Session,
    pub(crate) brokers: [Broker; 2],
    /// Without one, what the session says goes to `heard`.
    pub(crate) client: Option<Client>,
    pub(crate) heard: Vec<Frame>,
    pub(crate) sabotage: Option<Sabotage>,
    now: Duration,
    is_leased: bool,
    /// The cluster that the directions open, and the one that the lease is for.
    first: usize,
    pub(crate) lease: Option<usize>,
    /// What the brokers say that they are.
    pub(crate) version: &'static str,
    /// Each message and cluster for which the session has been given a confirm.
    confirmed: BTreeSet<(usize, usize)>,
    is_traced: bool,
}

pub(crate) fn course(first: usize, leased: bool) -> Course {
    let order = [first, 1 - first].into_iter().take(if leased { 1 } else { 2 });
    let clusters = order.map(|at| CLUSTERS[at].into()).collect();
    let place = |name: &str| {
        let endpoints = vec![format!("{name}1"), format!("{name}2")];
        Place {
            name: name.into(),
            pair: "pair".into(),
            endpoints,
            consume: true,
            ..Place::default()
        }
    };
    let ways = vec![Way { pair: "pair".into(), leased, clusters }];
    let split = Split { weights: [("pair".into(), 1)].into(), by_key: false };
    let links = ExchangeLinks { linked: ["linked".into()].into(), changing: ["new".into()].into() };
    let exchange_links = [("pair".into(), links)].into();
    Course { ways, split, exchange_links, places: CLUSTERS.map(place).into(), ..Course::default() }
}

impl World {
    /// One whose session has been let in.
    pub(crate) fn new(rng: StdRng, is_leased: bool) -> Self {
        Self::of(rng, is_leased, "3.10.8", true)
    }

    pub(crate) fn of(
        mut rng: StdRng,
        is_leased: bool,
        version: &'static str,
        notify_cancel: bool,
    ) -> Self {
        let (first, lot) = (rng.random_range(0..2), rng.random());
        let terms = Terms { patience: PATIENCE, notify_blocked: true, notify_cancel, lot };
        let mut this = Self {
            rng,
            session: Session::new(terms, course(first, is_leased), Duration::ZERO),
            brokers: Default::default(),
            client: None,
            heard: Vec::new(),
            sabotage: None,
            now: Duration::ZERO,
            is_leased,
            first,
            lease: Some(first),
            version,
            confirmed: BTreeSet::new(),
            is_traced: variable("SEED").is_some(),
        };
        this.wait(Duration::ZERO).and_then(|()| this.flush()).unwrap();
        assert_eq!(this.heard, [Frame::new(0, method!(Connection connection::OpenOk))]);
        this
    }

    fn trace(&self, what: std::fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{:?} {what}", self.now);
        }
    }

    pub(crate) fn with(&mut self, change: impl FnOnce(&mut Session)) -> Verdict {
        self.session.at(self.now);
        let is_forged = self.sabotage == Some(Sabotage::ForgeLease);
        self.session.set_leased(|_, cluster| {
            is_forged || self.lease.is_some_and(|at| CLUSTERS[at] == cluster)
        });
        change(&mut self.session);
        self.session.actions().collect::<Vec<_>>().into_iter().try_for_each(|one| self.act(one))
    }

    fn act(&mut self, action: Action) -> Verdict {
        self.trace(format_args!("    {action:?}"));
        match action {
            Action::Client(frame) => return self.tell(frame),
            Action::Connect { leg, endpoint, .. } => {
                let at = CLUSTERS.iter().position(|name| endpoint.starts_with(name)).unwrap();
                self.brokers[at].links.insert(leg, Link::default());
            }
            Action::Leg(leg, frame) => {
                let link = self.brokers.iter_mut().find_map(|broker| broker.links.get_mut(&leg));
                link.ok_or(format!("there is no leg {leg}"))?.unread.push_back(frame);
            }
            Action::Reset(leg) => self.brokers.iter_mut().for_each(|broker| {
                broker.cut(leg);
                broker.links.remove(&leg);
            }),
            Action::Trouble { .. } => {}
        }
        Ok(())
    }

    fn tell(&mut self, frame: Frame) -> Verdict {
        let Some(client) = &mut self.client else {
            self.heard.push(frame);
            return Ok(());
        };
        let Some(id) = client.take(frame)? else { return Ok(()) };
        let by = |at| self.confirmed.contains(&(id, at));
        ensure(by(0) || by(1), || format!("message {id} was confirmed by no broker"))?;
        ensure(!self.is_leased || self.lease.is_some_and(by), || {
            format!("message {id} was confirmed without the lease")
        })
    }

    pub(crate) fn wait(&mut self, time: Duration) -> Verdict {
        self.now += time;
        self.with(Session::tick)
    }

    pub(crate) fn send(&mut self, mut frame: Frame) -> Verdict {
        use amq_protocol::protocol::{AMQPClass::Basic, basic::AMQPMethod::Qos};

        if let (Basic(Qos(qos)), Some(Sabotage::WidenPrefetch)) = (&mut frame.method, self.sabotage)
        {
            qos.prefetch_count += 1;
        }
        self.trace(format_args!("client: {frame:?}"));
        self.with(|session| session.from_client(frame))
    }

    /// Gives the client a turn.
    pub(crate) fn let_client(&mut self, is_busy: bool) -> Verdict {
        let client = self.client.as_mut().filter(|_| self.session.wants_frames());
        let frame = client.and_then(|client| client.next(is_busy, &mut self.rng));
        frame.map_or(Ok(()), |frame| self.send(frame))
    }

    pub(crate) fn legs(&self) -> Vec<(usize, LegId)> {
        (0..2).flat_map(|at| self.brokers[at].links.keys().map(move |leg| (at, *leg))).collect()
    }

    /// Passes on the leg's next event, and says whether there was one.
    fn hear(&mut self, at: usize, leg: LegId) -> Result<bool, String> {
        use amq_protocol::protocol::{AMQPClass::Basic, basic::AMQPMethod::Deliver};

        let link = self.brokers[at].links.get_mut(&leg);
        let Some(mut event) = link.and_then(|link| link.events.pop_front()) else {
            return Ok(false);
        };
        match (&mut event, self.sabotage) {
            (Event::Confirm(_, messages), Some(Sabotage::ForgeConfirms)) => messages.clear(),
            (Event::Confirm(..), Some(Sabotage::LoseMessages)) => {
                self.brokers[at].queues.values_mut().for_each(|queue| queue.clear());
            }
            (Event::Confirm(_, messages), Some(Sabotage::CopyMessages)) => {
                self.brokers[at]
                    .queues
                    .values_mut()
                    .for_each(|queue| queue.extend(messages.clone()));
            }
            (
                Event::Frame(Frame { method: Basic(Deliver(deliver)), .. }),
                Some(Sabotage::ForgeTags),
            ) => {
                deliver.delivery_tag += 100;
            }
            _ => {}
        }
        self.trace(format_args!("leg {leg} of {}: {event:?}", CLUSTERS[at]));
        if let Event::Confirm(_, messages) = &event {
            self.confirmed.extend(messages.iter().map(|content| (id(content), at)));
        }
        let version = self.version;
        self.with(|session| match event {
            Event::Opened => session.leg_opened(leg, version),
            Event::Frame(frame) | Event::Confirm(frame, _) => session.from_leg(leg, frame),
            Event::Lost => session.leg_lost(leg, "it was reset", None),
        })?;
        Ok(true)
    }

    /// One leg gets a little further, in either direction.
    pub(crate) fn step(&mut self) -> Verdict {
        let Some(&(at, leg)) = self.legs().choose(&mut self.rng) else { return Ok(()) };
        self.brokers[at].serve(leg, self.rng.random_range(0..5))?;
        (0..self.rng.random_range(0..5)).try_for_each(|_| self.hear(at, leg).map(drop))
    }

    /// Every leg gets as far as it can while no time passes.
    pub(crate) fn flush(&mut self) -> Verdict {
        for _ in 0..1_000 {
            let mut has_moved = false;
            for (at, leg) in self.legs() {
                self.brokers[at].serve(leg, usize::MAX)?;
                while self.hear(at, leg)? {
                    has_moved = true;
                }
            }
            if !has_moved {
                return Ok(());
            }
        }
        Err("the session and the brokers never stop talking".into())
    }

    pub(crate) fn fault(&mut self) -> Verdict {
        let (kind, at) = (self.rng.random_range(0..12), self.rng.random_range(0..2));
        self.trace(format_args!("fault {kind} on {}", CLUSTERS[at]));
        match kind {
            0..3 => {
                let broker = &mut self.brokers[at];
                if let Some(&leg) = broker.links.keys().choose(&mut self.rng) {
                    broker.cut(leg);
                }
            }
            3 => self.brokers[at].has_alarm ^= true,
            4 | 5 => self.brokers[at].is_frozen ^= true,
            6 => self.lease = self.rng.random::<bool>().then_some(at),
            7 => return self.with(Session::reset),
            8 | 9 => return self.redirect(at),
            _ => return self.heal(),
        }
        Ok(())
    }

    fn redirect(&mut self, first: usize) -> Verdict {
        self.first = first;
        let mut course = course(first, self.is_leased);
        let place = course.places.choose_mut(&mut self.rng).unwrap();
        match self.rng.random_range(0..8) {
            0 => place.endpoints.clear(),
            1 => _ = place.endpoints.remove(self.rng.random_range(0..2)),
            2 => place.consume = false,
            3 => place.blocked = true,
            4 => course.ways.clear(),
            5 => course.places.reverse(),
            _ => {}
        }
        course.overlay = self.rng.random_ratio(1, 5);
        self.trace(format_args!("{course:?}"));
        self.with(|session| session.follow(course))
    }

    pub(crate) fn heal(&mut self) -> Verdict {
        for broker in &mut self.brokers {
            (broker.has_alarm, broker.is_frozen) = (false, false);
        }
        self.lease = Some(self.first);
        let course = course(self.first, self.is_leased);
        self.with(|session| session.follow(course))
    }
}
