//! The RabbitMQ configuration that matches a cluster's declared split-brain policy.

use super::types::SplitBrain;
use crate::base::Word;

impl SplitBrain {
    /// Returns the lines of `rabbitmq.conf` for this policy. `version` is RabbitMQ's version, if it is
    /// known.
    pub fn rabbitmq_conf(self, version: Option<&str>) -> Vec<String> {
        let numbers: Vec<u32> = version
            .unwrap_or_default()
            .split('.')
            .map_while(|number| number.parse().ok())
            .take(2)
            .collect();
        let setting = format!("cluster_partition_handling = {}", self.word().replace('-', "_"));
        let khepri = "# Khepri ignores this setting: a minority never pauses, and cannot confirm to a quorum queue.";
        let lines: &[&str] = match numbers.as_slice() {
            [..=3, _] => &[&setting],
            [4, ..=2] | [] | [_] => &[
                "# For a cluster on Mnesia. Khepri is the default for new clusters from 4.2.",
                khepri,
                &setting,
            ],
            _ => &["# No line is needed: from 4.3 there is only Khepri.", khepri],
        };
        lines.iter().map(|line| (*line).to_owned()).collect()
    }
}

#[test]
fn the_setting_is_given_only_where_it_has_an_effect() {
    let conf = |version| SplitBrain::PauseMinority.rabbitmq_conf(Some(version));
    assert_eq!(conf("3.10.8"), ["cluster_partition_handling = pause_minority"]);
    assert!(conf("4.2.5")[0].contains("Khepri") && conf("4.2.5")[2] == conf("3.10.8")[0]);
    assert!(conf("4.3.0").iter().all(|line| line.starts_with('#')));
}
