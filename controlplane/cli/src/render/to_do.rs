//! Renders the "To do" list of `tandem status`.

use serde_json::{Value, json};
use tandem_server::to_do::Task;

pub(crate) fn json(tasks: &[Task]) -> Value {
    tasks
        .iter()
        .map(|it| json!({ "what": it.what, "command": super::fields::if_set(&it.command) }))
        .collect()
}

pub(crate) fn text(tasks: &[Task]) -> String {
    let lines = tasks.iter().map(|Task { what, command }| match command.as_str() {
        "" => format!("\n  - {what}"),
        _ => format!("\n  - {what}:\n      {command}"),
    });
    if tasks.is_empty() {
        String::new()
    } else {
        format!("\n\nTo do:{}", lines.collect::<String>())
    }
}
