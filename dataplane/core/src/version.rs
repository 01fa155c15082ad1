//! The version of directions, which keeps an edge from going back to older ones.

/// The version of directions, or of a node's whole state.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Version {
    /// Rises when the control plane is restored or recovered by force.
    pub epoch: u64,
    /// Tells apart two epochs with the same number.
    pub epoch_id: String,
    /// Rises with the log, within an epoch.
    pub revision: u64,
}

impl Version {
    /// Whether an edge that holds this version may accept `offered`.
    ///
    /// An equal version is accepted, since the same directions may arrive with different flags. Two epochs
    /// with the same number come from two sites that were recovered separately. Neither follows from the
    /// other, so the edge keeps the one that it has.
    pub fn admits(&self, offered: &Self) -> bool {
        offered.epoch > self.epoch
            || (self.same_epoch(offered) && offered.revision >= self.revision)
    }

    /// Whether an edge that has seen this epoch may listen to a node whose version is `offered`.
    pub fn admits_epoch(&self, offered: &Self) -> bool {
        offered.epoch > self.epoch || self.same_epoch(offered)
    }

    fn same_epoch(&self, other: &Self) -> bool {
        (self.epoch, &self.epoch_id) == (other.epoch, &other.epoch_id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version(epoch: u64, id: &str, revision: u64) -> Version {
        Version { epoch, epoch_id: id.into(), revision }
    }

    #[test]
    fn never_goes_back() {
        let held = version(5, "x", 10);
        assert!(held.admits(&version(5, "x", 10)));
        assert!(held.admits(&version(5, "x", 11)));
        assert!(!held.admits(&version(5, "x", 9)));
        assert!(!held.admits(&version(4, "w", 99)));
    }

    #[test]
    fn follows_a_new_epoch_whatever_its_revision_but_not_a_rival_one() {
        let held = version(5, "x", 10);
        assert!(held.admits(&version(6, "y", 1)));
        assert!(!held.admits(&version(5, "y", 99)));
        assert!(!held.admits_epoch(&version(5, "y", 99)));
        assert!(held.admits_epoch(&version(5, "x", 1)));
    }
}
