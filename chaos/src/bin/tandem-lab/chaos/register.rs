//! Reads and writes one route's weight through every node, and checks that the history is
//! linearizable.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::ensure;
use parking_lot::Mutex;
use porcupine_rs::{CheckResult, Model, Operation};
use tandem_client::{Connection, Context};
use tandem_proto::v1::admin_client::AdminClient;
use tandem_proto::v1::routing_client::RoutingClient;
use tandem_proto::v1::{ResolveRequest, Route, SetRouteRequest};
use tokio::task::JoinSet;

const PACE: Duration = Duration::from_millis(100);
const CALL_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
enum Op {
    Write(u32),
    /// Zero if the route does not exist.
    Read(u32),
}

#[derive(Clone, Debug)]
struct Weight;

impl Model for Weight {
    type State = u32;
    type Op = Op;
    type Metadata = ();

    fn init() -> u32 {
        0
    }

    fn step(state: &u32, op: &Op) -> (bool, u32) {
        match op {
            Op::Write(value) => (true, *value),
            Op::Read(value) => (value == state, *state),
        }
    }
}

struct Shared {
    context: Context,
    route: String,
    began: Instant,
    next: AtomicU32,
    history: Mutex<Vec<Operation<Weight>>>,
}

/// The clients of one route's weight, one for each node, and the history of their calls.
pub(super) struct Register(Arc<Shared>, JoinSet<()>);

impl Register {
    pub(super) fn start(context: Context) -> Self {
        let route = format!("register-{}", rand::random::<u32>());
        let shared = Arc::new(Shared {
            context,
            route,
            began: Instant::now(),
            next: AtomicU32::new(1),
            history: Mutex::default(),
        });
        let mut clients = JoinSet::new();
        for address in shared.context.endpoints() {
            clients.spawn(client(Arc::clone(&shared), address.clone()));
        }
        Self(shared, clients)
    }

    /// Stops the clients, and returns the number of operations. Fails if they are not linearizable.
    pub(super) async fn finish(mut self) -> anyhow::Result<usize> {
        self.1.shutdown().await;
        let history = std::mem::take(&mut *self.0.history.lock());
        let operations = history.len();
        ensure!(history.iter().any(|done| matches!(done.op, Op::Read(1..))), "no write was read");
        ensure!(is_linearizable(history), "the {operations} reads and writes are not linearizable");
        Ok(operations)
    }
}

fn is_linearizable(mut history: Vec<Operation<Weight>>) -> bool {
    // A write of unknown outcome that nobody read may as well not have happened.
    let read: Vec<u32> = history
        .iter()
        .filter_map(|done| if let Op::Read(value) = done.op { Some(value) } else { None })
        .collect();
    history.retain(|done| {
        done.return_time != i64::MAX || matches!(done.op, Op::Write(value) if read.contains(&value))
    });
    porcupine_rs::check_operations_timeout(&history, Duration::from_secs(60)) == CheckResult::Ok
}

fn operation(op: Op, call_time: i64, return_time: i64) -> Operation<Weight> {
    Operation { client_id: None, call_time, return_time, op, metadata: None }
}

async fn client(shared: Arc<Shared>, address: String) {
    loop {
        if let Ok(connection) = shared.context.connect(&address).await {
            while let Ok(Some(())) =
                tokio::time::timeout(CALL_LIMIT, call(&shared, connection.clone())).await
            {
                tokio::time::sleep(PACE).await;
            }
        }
        tokio::time::sleep(PACE).await;
    }
}

async fn call(shared: &Shared, connection: Connection) -> Option<()> {
    let now = || shared.began.elapsed().as_nanos() as i64;
    let called = now();
    if rand::random_bool(0.6) {
        let request =
            ResolveRequest { route: shared.route.clone(), site: "dc1".into(), up_to_date: true };
        // Only an answer with a quorum claims to be up to date.
        let weight = match RoutingClient::new(connection).resolve(request).await {
            Ok(answer) => {
                answer.into_inner().directions.filter(|found| found.quorum)?.consume.first()?.weight
            }
            Err(status) => (status.code() == tonic::Code::NotFound).then_some(0)?,
        };
        shared.history.lock().push(operation(Op::Read(weight), called, now()));
        return Some(());
    }
    // The write is recorded before it is sent, with no end time: until it is seen to return, it may take
    // effect at any time.
    let value = shared.next.fetch_add(1, Ordering::Relaxed);
    let place = {
        let mut history = shared.history.lock();
        history.push(operation(Op::Write(value), called, i64::MAX));
        history.len() - 1
    };
    let route = Route {
        name: shared.route.clone(),
        pairs: [("main".into(), value)].into(),
        ..Route::default()
    };
    AdminClient::new(connection)
        .set_route(SetRouteRequest { route: Some(route), options: None })
        .await
        .ok()?;
    shared.history.lock()[place].return_time = now();
    Some(())
}

#[test]
fn a_stale_read_is_caught_and_a_write_that_timed_out_may_land_late() {
    let writes = [
        operation(Op::Write(1), 0, 1),
        operation(Op::Write(2), 2, i64::MAX),
        operation(Op::Write(3), 3, 4),
    ];
    let then_read =
        |value| is_linearizable([&writes[..], &[operation(Op::Read(value), 5, 6)]].concat());
    assert_eq!([1, 2, 3].map(then_read), [false, true, true]);
}
