//! Reads and replaces the user name and password in a client's `connection.start-ok`.

use amq_protocol::protocol::connection::StartOk;
use amq_protocol::types::parsing::parse_field_table;

/// The mechanism by which a client logs in with its TLS certificate.
pub const EXTERNAL: &str = "EXTERNAL";

/// Returns the user name and password of a PLAIN or AMQPLAIN login.
pub fn credentials(login: &StartOk) -> Option<(String, String)> {
    let response = login.response.as_bytes();
    match login.mechanism.as_str() {
        "PLAIN" => {
            let mut parts = std::str::from_utf8(response).ok()?.splitn(3, '\0').skip(1);
            Some((parts.next()?.to_owned(), parts.next()?.to_owned()))
        }
        "AMQPLAIN" => {
            // The response is a field table without the length prefix.
            let table = [&(response.len() as u32).to_be_bytes(), response].concat();
            let (_, table) = parse_field_table(&table[..]).ok()?;
            let field = |name: &str| Some(table.inner().get(name)?.as_long_string()?.to_string());
            Some((field("LOGIN")?, field("PASSWORD")?))
        }
        _ => None,
    }
}

/// Replaces the credentials in `login` with a PLAIN login as `user`.
pub fn log_in_as(login: StartOk, user: &str, password: &str) -> StartOk {
    StartOk { mechanism: "PLAIN".into(), response: format!("\0{user}\0{password}").into(), ..login }
}

/// Replaces the password in `login`, if it has one.
pub(crate) fn replace_password(login: &mut StartOk, password: &str) {
    if let Some((user, _)) = credentials(login) {
        *login = log_in_as(std::mem::take(login), &user, password);
    }
}
