//! Installing from another machine's install.

use std::fs;

use crate::support::files::{edit, shards_in};
use crate::support::hub::{Hub, Manners, SEEING};
use crate::support::{Deltafin, TestServer, repo};

#[test]
fn a_mirror_serves_an_install_from_all_its_drives_with_its_hashes() {
    let [source, drive, roots @ ..] = [(); 5].map(|()| tempfile::Builder::new().prefix("a drive ").tempdir().unwrap());
    let setup = ["setup", "--model", SEEING];
    let spread = [&setup[..], &["--drive", drive.path().to_str().unwrap()]].concat();
    Hub::start(Manners::default()).command(source.path(), &spread).succeeds();
    assert!(!shards_in(drive.path()).is_empty() && !shards_in(source.path()).is_empty());
    let mirror =
        TestServer::from(Deltafin::new(&["mirror", "--listen=127.0.0.1:0", "--api-key=key"]).root(source.path()));
    let from_mirror = |root: usize, flags: &[&str]| {
        let command = Deltafin::new(&[&setup, flags].concat()).root(roots[root].path());
        command.env("HF_ENDPOINT", format!("http://{}", mirror.address)).env("HF_TOKEN", "key")
    };

    from_mirror(0, &[]).succeeds();
    let record =
        |root: &tempfile::TempDir| fs::read(root.path().join("models/test/seeing/.deltafin/install.json")).unwrap();
    assert_eq!(record(&roots[0]), record(&source), "the same revision, files and hashes");
    from_mirror(1, &["--stream"]).succeeds();
    let image = repo("fixtures/vision-images/plain.png");
    let run = ["--model", SEEING, "--json", "--max-new=3", "--prompt=Hi", "--image", image.to_str().unwrap()];
    let digest = |root: usize| {
        let command = Deltafin::run(&run).root(roots[root].path()).env("HF_TOKEN", "key");
        command.env("HF_ENDPOINT", format!("http://{}", mirror.address)).json()["logits_digest"].take()
    };
    assert_eq!(digest(0), digest(1));

    edit(&shards_in(drive.path())[0], |bytes| *bytes.last_mut().unwrap() ^= 1);
    assert!(from_mirror(2, &[]).finish().2.contains("doesn't match its SHA-256"));

    fs::write(source.path().join("models/test/seeing/notes.txt"), "private").unwrap();
    mirror.get("/test/seeing/resolve/main/config.json").error(401);
    let client = mirror.sending("authorization", "Bearer key");
    for path in
        ["main/notes.txt", "main/.deltafin%2Finstall.json", "main/..%2Fseeing%2Fconfig.json", "other/config.json"]
    {
        client.get(&format!("/test/seeing/resolve/{path}")).error(404);
    }
}
