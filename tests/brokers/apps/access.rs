//! Requests, placement and approval.

use serde_json::json;
use tandem_lab::Key;

use super::*;

/// Leaves shop publishing to sales on main and to mail on spare, and till consuming both. Gives shop's key.
pub(super) async fn is_requested_placed_and_approved(company: &Company) -> Key {
    let Stand { plane, lab, a, b } = &company.stand;
    let token = company.say("token create ann --role requester --app shop").await["token"].clone();
    let (address, ca) = (plane.nodes[0].address(), plane.dir.join("ca.pem"));
    let context = format!("endpoints = [{address:?}]\nca = {ca:?}\ntoken = {token}\n");
    let ann = format!("--context {}", lab.write("ann.toml", context).unwrap());
    company.say(&format!("app create shop {ann}")).await;
    assert_has(company.refused(&format!("app create till {ann}")).await, &["does not cover"]);
    company.say("app create till --owner payments").await;

    let ask = async |topic: &str, rate: u32| {
        let flags = format!(
            "--topic {topic} --queue {topic}.q --producer shop --consumer till --rate {rate}"
        );
        company.say(&format!("access request {flags} {ann}")).await["id"].clone()
    };
    let sales = ask("sales", 12_000).await;
    assert_has(company.refused(&format!("access approve {sales} {ann}")).await, &["requester"]);
    let approved = company.say(&format!("access approve {sales}")).await;
    assert_has(approved["placement"].to_string(), &["on main, the only pair with room"]);
    for cluster in [a, b] {
        let bindings = cluster.brokers[0].get("bindings/%2f/e/sales/q/sales.q").await.unwrap();
        assert_eq!(bindings[0]["routing_key"], "sales.q");
    }
    let mail = ask("mail", 1_000).await;
    assert_eq!(company.say(&format!("access approve {mail}")).await["pairs"], json!(["spare"]));

    let huge = ask("huge", 9_500).await;
    assert_has(
        company.refused(&format!("access approve {huge}")).await,
        &["no pair has room", "main (", "spare ("],
    );
    assert_has(company.refused("route get huge --site dc1").await, &["no route"]);
    assert_has(company.refused(&format!("access reject {huge}")).await, &["reason"]);
    company.say(&format!("access reject {huge} --reason too-much")).await;
    assert_has(
        company.refused(&format!("access approve {huge}")).await,
        &["rejected by admin", "too-much"],
    );
    let history = company.say("events --route sales").await.to_string();
    assert_has(
        history,
        &[r#""actor":"ann","kind":"access""#, r#""actor":"admin","kind":"access""#],
    );

    assert_has(
        company.refused(&format!("key issue --app till --topic sales {ann}")).await,
        &["does not cover"],
    );
    let key = plane.key(&format!("issue {ann}"), "shop", "sales").await.unwrap();
    assert_has(company.refused("key issue --app shop --topic sales").await, &["key rotate"]);
    let listed = company.say(&format!("usage --unused 0s {ann}")).await;
    assert_eq!(listed["grants"].as_array().unwrap().len(), 2, "{listed}");
    key
}
