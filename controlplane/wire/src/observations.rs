//! Converts the nodes' observations of brokers, and the verdicts that are drawn from them.

use std::time::Duration;

use prost::Message;
use tandem_core::base::Timestamp;
use tandem_core::health::{BrokerStatus, CommittedVerdict, Observation, Observations, Verdict};
use tandem_proto::v1 as api;

use crate::{Wire, WireError, required, store};

/// Encodes all of one node's observations, to be sent to the leader.
pub fn encode_observations(by_cluster: &Observations) -> Vec<u8> {
    let millis = |time: Duration| time.as_millis() as u64;
    let observations = by_cluster.iter().flat_map(|(cluster, brokers)| {
        brokers.iter().map(move |(broker, observation)| store::Observation {
            cluster: cluster.to_string(),
            broker: broker.to_string(),
            finding: Some(observation.status.to_wire()),
            lasted_ms: millis(observation.lasted),
            since_restart_ms: observation.since_restart.map(millis),
        })
    });
    store::Observations { observations: observations.collect() }.encode_to_vec()
}

/// Decodes what [`encode_observations`] wrote.
pub fn decode_observations(bytes: &[u8]) -> Result<Observations, WireError> {
    let mut by_cluster = Observations::new();
    for form in store::Observations::decode(bytes)?.observations {
        let observation = Observation {
            status: required(form.finding, "a broker's status")?,
            lasted: Duration::from_millis(form.lasted_ms),
            since_restart: form.since_restart_ms.map(Duration::from_millis),
        };
        by_cluster.entry(form.cluster.into()).or_default().insert(form.broker.into(), observation);
    }
    Ok(by_cluster)
}

impl Wire for BrokerStatus {
    type Form = api::Finding;

    fn to_wire(&self) -> api::Finding {
        let Self { state, detail, config_error, version } = self.clone();
        api::Finding { state: state.to_wire(), detail, config_error, version }
    }

    fn from_wire(form: api::Finding) -> Result<Self, WireError> {
        let api::Finding { state, detail, config_error, version } = form;
        Ok(Self { state: Wire::from_wire(state)?, detail, config_error, version })
    }
}

impl Wire for Verdict {
    type Form = api::Verdict;

    fn to_wire(&self) -> api::Verdict {
        api::Verdict {
            health: self.health.to_wire(),
            detail: self.detail.clone(),
            brokers: self.brokers.to_wire(),
        }
    }

    fn from_wire(form: api::Verdict) -> Result<Self, WireError> {
        Ok(Self {
            health: Wire::from_wire(form.health)?,
            detail: form.detail,
            brokers: Wire::from_wire(form.brokers)?,
        })
    }
}

impl Wire for CommittedVerdict {
    type Form = store::Committed;

    fn to_wire(&self) -> store::Committed {
        store::Committed { verdict: Some(self.verdict.to_wire()), since_unix_ms: self.since.0 }
    }

    fn from_wire(form: store::Committed) -> Result<Self, WireError> {
        Ok(Self {
            verdict: required(form.verdict, "verdict")?,
            since: Timestamp(form.since_unix_ms),
        })
    }
}
