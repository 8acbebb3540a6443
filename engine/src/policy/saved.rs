//! Keeping what the policy has learned across restarts: on K3 it takes many minutes of trials.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use deltafin_storage::write_whole;

use super::Policy;
use super::costs::Costs;
use super::record::Record;

const FORMAT_VERSION: u32 = 1;
const SAVE_EVERY: Duration = Duration::from_secs(60);

/// It holds the BLAKE3 of the rest, and then the version, the costs and the records in postcard.
pub struct PolicyFile {
    path: PathBuf,
    saved: Instant,
}

impl PolicyFile {
    /// `setup` names all that the figures depend on: the weights, the drafters and the processors.
    pub fn new(root: &Path, setup: blake3::Hash) -> Self {
        Self { path: root.join("drafting").join(&setup.to_hex()[..32]), saved: Instant::now() }
    }

    /// A file that is missing, damaged or another version's leaves the policy to learn anew.
    pub fn load_into(&self, policy: &mut Policy) {
        let bytes = fs::read(&self.path).unwrap_or_default();
        let Some((_, body)) = bytes.split_first_chunk().filter(|(hash, body)| blake3::hash(body) == **hash) else {
            return;
        };
        if let Ok((FORMAT_VERSION, costs, records)) = postcard::from_bytes::<(u32, Costs, [Vec<Record>; 2])>(body) {
            policy.costs = costs;
            policy.costs.forget_level();
            policy.records = records;
        }
    }

    /// Unless it `is_last`, at most once a minute. Only speed depends on it, so a failure is no error.
    pub fn save(&mut self, policy: &Policy, is_last: bool) {
        if policy.costs.unit().is_some() && (is_last || self.saved.elapsed() > SAVE_EVERY) {
            self.saved = Instant::now();
            self.write(policy);
        }
    }

    fn write(&self, policy: &Policy) -> Option<()> {
        let body = postcard::to_stdvec(&(FORMAT_VERSION, &policy.costs, &policy.records)).ok()?;
        write_whole(&self.path, &[blake3::hash(&body).as_slice(), &body[..]]).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prices_and_calibration_outlive_the_process_and_a_damaged_file_is_ignored() {
        let root = tempfile::tempdir().unwrap();
        let mut file = PolicyFile::new(root.path(), blake3::hash(b"a setup"));
        let mut taught = Policy::new(2, None);
        for round in 0..200 {
            taught.passed(1 + 7 * (round % 2), Some(1.0 + 0.1 * (round % 2) as f64), 1);
            taught.records[1][1].calibration.record(0.9, false);
        }
        file.save(&taught, true);
        let beliefs = |policy: &Policy| (policy.costs.price(8), policy.records[1][1].calibration.chance(0.9));
        let loaded = |file: &PolicyFile| {
            let mut policy = Policy::new(2, None);
            file.load_into(&mut policy);
            policy
        };
        let fresh = beliefs(&Policy::new(2, None));
        let mut restarted = loaded(&file);
        assert!(beliefs(&restarted) == beliefs(&taught) && beliefs(&taught) != fresh);
        restarted.passed(1, Some(30.0), 1);
        assert!((restarted.costs.unit().unwrap() - 30.0).abs() < 0.1 && restarted.costs.price(8) < 1.3);

        assert_eq!(beliefs(&loaded(&PolicyFile::new(root.path(), blake3::hash(b"another")))), fresh);
        let mut bytes = fs::read(&file.path).unwrap();
        bytes[60] ^= 1;
        fs::write(&file.path, bytes).unwrap();
        assert_eq!(beliefs(&loaded(&file)), fresh);
    }
}
