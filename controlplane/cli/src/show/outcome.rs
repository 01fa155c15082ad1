//! What a change did.

use serde_json::{Value, json};
use tandem_core::event::EventKind;
use tandem_core::fleet::{Action, FieldChange};
use tandem_proto::v1::{Change, Outcome};

use crate::output::Output;

pub(crate) fn print(outcome: &Outcome, dry_run: bool, out: Output) -> anyhow::Result<()> {
    let warnings = outcome
        .warnings
        .iter()
        .map(|warning| json!({ "field": warning.field, "message": warning.message }));
    let changed = !outcome.changes.is_empty() || !outcome.events.is_empty();
    let json = json!({
        "changed": changed,
        "dry_run": dry_run,
        "repeated": outcome.repeated,
        "revision": outcome.revision,
        "changes": outcome.changes.iter().map(change_json).collect::<Vec<_>>(),
        "warnings": warnings.collect::<Vec<_>>(),
        "events": super::events::json(&outcome.events),
    });

    let mut lines: Vec<String> = outcome.changes.iter().flat_map(change_lines).collect();
    let consequences = outcome.events.iter().filter(|event| event.kind != EventKind::Fleet.word());
    lines.extend(consequences.map(|event| event.message.clone()));
    let verdict = match (outcome.repeated, changed, dry_run) {
        (true, ..) => "Already done under this request id",
        (_, false, _) => "No changes",
        (_, true, true) => "Dry run: nothing was changed",
        (_, true, false) => "Done",
    };
    lines.push(format!("{verdict}. Revision {}.", outcome.revision));
    out.print(json, lines.join("\n"))
}

fn change_json(change: &Change) -> Value {
    let fields = change
        .fields
        .iter()
        .map(|field| json!({ "field": field.field, "from": field.from, "to": field.to }));
    json!({ "action": change.action, "kind": change.kind, "name": change.name, "fields": fields.collect::<Vec<_>>() })
}

fn change_lines(change: &Change) -> impl Iterator<Item = String> {
    let sign = match change.action.parse() {
        Ok(Action::Add) => '+',
        Ok(Action::Remove) => '-',
        Ok(Action::Change) | Err(_) => '~',
    };
    let fields = change.fields.iter().cloned().map(|field| FieldChange {
        field: field.field,
        from: field.from,
        to: field.to,
    });
    std::iter::once(format!("{sign} {} {}", change.kind, change.name))
        .chain(fields.map(|field| format!("    {field}")))
}
