//! Requests, placement and approval.

use serde_json::json;

use super::*;

/// Afterwards the application `shop` may publish to the topics `sales` (on the pair `main`) and `mail` (on
/// `spare`), and `till` may consume both.
pub(super) async fn access_is_requested_placed_and_approved(fixture: &mut TwoPairs) {
    let Testbed { plane, lab, a, b } = &fixture.testbed;
    let token =
        fixture.json_line("token create ann --role requester --app shop").await["token"].clone();
    let (address, ca) = (plane.nodes[0].address(), plane.dir.join("ca.pem"));
    let context = format!("endpoints = [{address:?}]\nca = {ca:?}\ntoken = {token}\n");
    let ann = format!("--context {}", lab.write("ann.toml", context).unwrap());
    fixture.json_line(&format!("app create shop {ann}")).await;
    assert_contains(fixture.refused(&format!("app create till {ann}")).await, &["does not cover"]);
    fixture.json_line("app create till --owner payments").await;

    let ask = async |topic: &str, rate: u32| {
        let flags = format!(
            "--topic {topic} --queue {topic}.q --producer shop --consumer till --rate {rate}"
        );
        fixture.json_line(&format!("access request {flags} {ann}")).await["id"].clone()
    };
    let sales = ask("sales", 12_000).await;
    assert_contains(
        fixture.refused(&format!("access approve {sales} {ann}")).await,
        &["requester"],
    );
    let approved = fixture.json_line(&format!("access approve {sales}")).await;
    assert_contains(approved["placement"].to_string(), &["on main, the only pair with room"]);
    for cluster in [a, b] {
        let bindings = cluster.brokers[0].get("bindings/%2f/e/sales/q/sales.q").await.unwrap();
        assert_eq!(bindings[0]["routing_key"], "sales.q");
    }
    let mail = ask("mail", 1_000).await;
    assert_eq!(
        fixture.json_line(&format!("access approve {mail}")).await["pairs"],
        json!(["spare"])
    );

    let huge = ask("huge", 9_500).await;
    assert_contains(
        fixture.refused(&format!("access approve {huge}")).await,
        &["no pair has room", "main (", "spare ("],
    );
    assert_contains(fixture.refused("route get huge --site dc1").await, &["no route"]);
    assert_contains(fixture.refused(&format!("access reject {huge}")).await, &["reason"]);
    fixture.json_line(&format!("access reject {huge} --reason too-much")).await;
    assert_contains(
        fixture.refused(&format!("access approve {huge}")).await,
        &["rejected by admin", "too-much"],
    );
    let history = fixture.json_line("events --route sales").await.to_string();
    assert_contains(
        history,
        &[r#""actor":"ann","kind":"access""#, r#""actor":"admin","kind":"access""#],
    );

    assert_contains(
        fixture.refused(&format!("key issue --app till --topic sales {ann}")).await,
        &["does not cover"],
    );
    let key = plane.key(&format!("issue {ann}"), "shop", "sales").await.unwrap();
    assert_contains(fixture.refused("key issue --app shop --topic sales").await, &["key rotate"]);
    let listed = fixture.json_line(&format!("usage --unused 0s {ann}")).await;
    assert_eq!(listed["grants"].as_array().unwrap().len(), 2, "{listed}");
    fixture.shop_key = Some(key);
}
