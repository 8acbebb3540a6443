//! What a Mac must be told: not to sleep, not to back the weights up, and not to index them. Elsewhere it does nothing.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::{Child, Command, Stdio};

const IS_MAC: bool = cfg!(target_os = "macos");
/// Spotlight skips a folder whose name ends so.
const NOT_INDEXED: &str = ".noindex";
const BACKUP_ATTRIBUTE: &str = "com.apple.metadata:com_apple_backup_excludeItem";
/// The string `com.apple.backupd` as a binary property list.
const BACKUP_EXCLUSION: &[u8] = b"bplist00_\x10\x11com.apple.backupd\x08\0\0\0\0\0\0\x01\x01\
    \0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x1c";

/// Keeps a Mac from sleeping for want of a user, until it is dropped or the process ends.
#[non_exhaustive]
pub struct StayAwake(Option<Child>);

impl StayAwake {
    pub fn begin() -> Self {
        let mut command = Command::new("/usr/bin/caffeinate");
        command.args(["-i", "-w", &std::process::id().to_string()]);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        Self(IS_MAC.then(|| command.spawn().ok()).flatten())
    }
}

impl Drop for StayAwake {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}

/// Has Time Machine skip a file, or a folder that holds only ours.
pub fn leave_out_of_backups(path: &Path) {
    if IS_MAC {
        rustix::fs::setxattr(path, BACKUP_ATTRIBUTE, BACKUP_EXCLUSION, rustix::fs::XattrFlags::empty()).ok();
    }
}

/// For a folder that we are about to fill. Indexing a terabyte of weights would take the drives from the model for days.
pub fn leave_unindexed(folder: &Path, is_ours_to_name: bool) {
    if IS_MAC && !hide_from_spotlight(folder, is_ours_to_name) {
        tracing::warn!(
            "Spotlight may index {}; add it to Search Privacy in System Settings, or end its name with {NOT_INDEXED}",
            folder.display()
        );
    }
}

/// With the link by which it was kept from Spotlight.
pub fn remove_empty_folder(folder: &Path) {
    if folder.canonicalize().and_then(fs::remove_dir).is_ok() {
        fs::remove_file(folder).ok();
    }
}

fn hide_from_spotlight(folder: &Path, is_ours_to_name: bool) -> bool {
    if let Some((parent, name)) =
        folder.parent().zip(folder.file_name()).filter(|_| is_ours_to_name && !folder.exists())
    {
        let mut hidden = name.to_owned();
        hidden.push(NOT_INDEXED);
        return fs::create_dir_all(parent.join(&hidden)).and_then(|()| symlink(hidden, folder)).is_ok();
    }
    let Ok(folder) = folder.canonicalize() else { return false };
    let device = |path: &Path| path.metadata().map(|about| about.dev()).ok();
    // The marker works only there.
    let is_a_volume = folder.parent().is_some_and(|parent| device(parent) != device(&folder));
    folder.iter().any(|name| name.as_encoded_bytes().ends_with(NOT_INDEXED.as_bytes()))
        || is_a_volume && fs::write(folder.join(".metadata_never_index"), "").is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_install_is_a_link_to_a_folder_that_spotlight_skips_and_a_users_folder_is_left_alone() {
        let root = tempfile::tempdir().unwrap();
        let install = root.path().join("owner/model-1.5");
        assert!(hide_from_spotlight(&install, true) && hide_from_spotlight(&install, true));
        assert!(install.canonicalize().unwrap().ends_with("owner/model-1.5.noindex"));
        assert!(!hide_from_spotlight(&root.path().join("owner"), false));
        assert!(!root.path().join("owner/.metadata_never_index").exists());
        remove_empty_folder(&install);
        assert_eq!(root.path().join("owner").read_dir().unwrap().count(), 0);
    }
}
