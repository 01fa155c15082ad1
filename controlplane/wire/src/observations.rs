//! What nodes see, and the verdicts drawn from it.

use std::time::Duration;

use prost::Message;
use tandem_core::time::Timestamp;
use tandem_core::verdict::{Committed, Finding, Observation, Observations, Verdict};
use tandem_proto::v1 as api;

use crate::{Wire, WireError, required, store};

/// Encodes all that a node sees.
pub fn encode_observations(seen: &Observations) -> Vec<u8> {
    let millis = |time: Duration| time.as_millis() as u64;
    let observations = seen.iter().flat_map(|(cluster, brokers)| {
        brokers.iter().map(move |(broker, seen)| store::Observation {
            cluster: cluster.to_string(),
            broker: broker.to_string(),
            finding: Some(seen.finding.to_wire()),
            lasted_ms: millis(seen.lasted),
            since_restart_ms: seen.since_restart.map(millis),
        })
    });
    store::Observations { observations: observations.collect() }.encode_to_vec()
}

/// The reverse of [`encode_observations`].
pub fn decode_observations(bytes: &[u8]) -> Result<Observations, WireError> {
    let mut seen = Observations::new();
    for form in store::Observations::decode(bytes)?.observations {
        let observation = Observation {
            finding: required(form.finding, "finding")?,
            lasted: Duration::from_millis(form.lasted_ms),
            since_restart: form.since_restart_ms.map(Duration::from_millis),
        };
        seen.entry(form.cluster.into()).or_default().insert(form.broker.into(), observation);
    }
    Ok(seen)
}

impl Wire for Finding {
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

impl Wire for Committed {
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
