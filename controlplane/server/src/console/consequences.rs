//! Says what an order leads to, beyond the log entry that its preview shows.

use tandem_core::spec::Mode;
use tandem_core::state::State;

use super::commands::CommandForm;

fn of_switch(form: &CommandForm, is_single_active: bool) -> Vec<&'static str> {
    let what = match (form.to.is_empty(), form.force) {
        (true, true) => {
            "This is forced. Tandem chooses by itself again, and publishers return to a healthy cluster even if it lacks queues, so they may lose messages."
        }
        (true, false) if is_single_active => "Tandem chooses the open cluster by itself again.",
        (true, false) => {
            "Each site's publishers return to their own cluster if it is healthy, and Tandem chooses by itself again."
        }
        (false, false) => {
            "Publishers stay on the chosen cluster until you end the switch, or that cluster fails."
        }
        (false, true) => {
            "This is forced. Publishers go to the chosen cluster even if it is unhealthy or lacks queues, so they may be blocked or lose messages."
        }
    };
    let how = match is_single_active {
        true => "If the open cluster changes, publishers pause until their leases have ended.",
        false => "Consumers keep reading from both clusters.",
    };
    vec![what, how]
}

fn of_verb(verb: &str) -> &'static str {
    match verb {
        "start-maintenance" => {
            "Publishers are moved away. Consumers stay connected, so that the queues drain."
        }
        "end-maintenance" => "Publishers return once the cluster has been stable and checked.",
        "freeze" => {
            "Until you resume, Tandem will not fail over or move publishers back automatically, even if a cluster fails."
        }
        "resume" => {
            "Where nothing else is frozen, Tandem fails over by itself again, and may move publishers at once."
        }
        "drill" => {
            "The drill moves real publishers to the other cluster and back. It sends numbered test messages to check for loss."
        }
        "quiet-drill" => {
            "Only the drill's test messages move to the other cluster. Real publishers stay where they are."
        }
        "abort-drill" => {
            "Traffic goes where it would have gone without the drill, and the drill counts as failed."
        }
        "move" | "drain-pair" => {
            "For each route, Tandem creates the topology on the new pair, attaches consumers to it, and then moves the publishers. It then blocks publishing to the old pair, and stops using that pair once the old queues are empty."
        }
        "cancel-move" => {
            "The route goes back to where it was. Consumers first take what has been published on the new pair."
        }
        "open-pair" => "New topics can be placed on the pair again. No route moves back.",
        "add-broker" => {
            "Tandem copies the topics, groups and offsets to the broker, and then opens it to producers."
        }
        "drain-broker" => {
            "The broker stops accepting writes. Once it is empty, it is marked as drained and you can retire it."
        }
        "relocate-broker" => {
            "The broker stops accepting writes. Move it to its new host once its stage is \"moving\"."
        }
        "retire-broker" => "The broker is taken out of use for good.",
        "cancel-broker" => "Tandem undoes what the operation has done to the broker.",
        "sync" => "The other cluster is changed. A queue that holds messages is not deleted.",
        "move-backlog" => {
            "Every waiting message is carried to the other cluster. Put the cluster in maintenance first, or it keeps filling."
        }
        "cancel-backlog-move" => "What has been moved stays on the other cluster.",
        "recover-backlog" => {
            "The copies are put in the other cluster's queues. If this cluster is only cut off, its own consumers get the same messages."
        }
        "cancel-recovery" => {
            "The cluster will deliver all that it holds, even what has been recovered."
        }
        _ => "",
    }
}

fn of_force(verb: &str) -> Option<&'static str> {
    Some(match verb {
        "start-maintenance" => "This is forced, so publishers may be left with no cluster.",
        "drill" | "quiet-drill" => {
            "This is forced, so it runs even in a blackout window or on a pair that is not ready."
        }
        "move" | "drain-pair" => {
            "This is forced, so it goes ahead without room, and leaves behind clients that do not follow."
        }
        "relocate-broker" => {
            "This is forced, so a topic that has no other broker takes no messages meanwhile."
        }
        "cancel-broker" => {
            "This is forced, so a moved broker is opened even if some of its data is missing."
        }
        "retire-broker" => {
            "This is forced, so whatever a broker that does not answer still holds is lost."
        }
        _ => return None,
    })
}

impl CommandForm {
    pub(super) fn consequences(&self, state: &State) -> Vec<&'static str> {
        if self.verb == "switch" {
            let pair = state.fleet().pairs().get(self.pair.as_str());
            return of_switch(self, pair.is_some_and(|it| it.spec.mode == Mode::SingleActive));
        }
        let waives = self.verb == "drain-broker" && !self.waivers.trim().is_empty();
        let waived = waives
            .then_some("The drain does not wait for what the waivers name, so that is given up.");
        [of_verb(&self.verb)]
            .into_iter()
            .chain(of_force(&self.verb).filter(|_| self.force))
            .chain(waived)
            .collect()
    }
}
