//! Against real RocketMQ, with its Java clients and mqadmin.

mod pair;
mod scale_in;
mod scale_out;
mod waivers;

use serde_json::Value;
use tandem_lab::rocketmq::{Cluster, Load};
use tandem_lab::{Lab, Layout, Plane, Proxy};
use tandem_remoting::{Command, Line, code};

/// The clusters are the pair main, which has the route orders.
async fn plane(lab: &Lab, clusters: &[&Cluster]) -> Plane {
    let plane = Plane::start(lab, Layout::SMALL).await.unwrap();
    apply(lab, &plane, clusters, "").await;
    for cluster in clusters {
        plane.sees(&cluster.name, "healthy").await.unwrap();
    }
    plane
}

async fn apply(lab: &Lab, plane: &Plane, clusters: &[&Cluster], pair: &str) {
    let tables: String =
        clusters.iter().zip(["dc1", "dc2"]).map(|(cluster, site)| cluster.table(site)).collect();
    let names: Vec<&String> = clusters.iter().map(|cluster| &cluster.name).collect();
    let rest = format!(
        "[[pair]]\nname = \"main\"\nclusters = {names:?}\nfailback_after = \"1s\"\n{pair}\n[[route]]\nname = \"orders\"\npairs = {{ main = 100 }}\n"
    );
    plane.ok(&["apply", "-f", &lab.write("fleet.toml", tables + &rest).unwrap()]).await.unwrap();
}

async fn proxy(lab: &Lab, plane: &Plane) -> Proxy {
    Proxy::start(lab, plane, lab.host(), "dc1", &["--protocol", "rocketmq", "--route", "orders"])
        .await
        .unwrap()
}

async fn refused(plane: &Plane, line: &str) -> String {
    plane.refused(&line.split(' ').collect::<Vec<_>>()).await.unwrap()
}

/// Waits until that broker of the cluster a is as wanted.
async fn broker(plane: &Plane, name: &str, wanted: impl Fn(&Value) -> bool) -> Value {
    let row =
        |list: &Value| list["brokers"].as_array()?.iter().find(|row| row["name"] == name).cloned();
    row(&plane
        .until(&["broker", "list", "a"], |list| row(list).is_some_and(|row| wanted(&row)))
        .await
        .unwrap())
    .unwrap()
}

async fn call(address: &str, request: Command) -> Command {
    Line::open(address, drop).await.unwrap().call(request).await.unwrap()
}

fn request(code: i32, fields: &str) -> Command {
    fields
        .split(' ')
        .map(|field| field.split_once('=').unwrap())
        .fold(Command::request(code), |request, (name, value)| request.with(name, value))
}

/// A plain send to queue 0.
fn send(topic: &str, broker: &str, properties: &str) -> Command {
    request(
        code::SEND_V2,
        &format!("a=tests b={topic} c=TBW102 d=4 e=0 f=0 g=1 h=0 i={properties} n={broker}"),
    )
    .with_body("x")
}

async fn assert_nothing_is_lost(load: &mut Load) {
    let counts = load.finish().await.unwrap();
    assert!(counts.confirmed > 0 && counts.lost == 0, "{counts:?}");
    assert_eq!(load.errors(), Vec::<String>::new());
}
