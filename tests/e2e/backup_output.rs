//! `gateway backup -`

use crate::support::*;

#[tokio::test]
async fn backup_fails_when_reader_closes_pipe() {
    let environment = TestEnvironment::new("").await;
    environment.run_checked_command(&["key", "create", "ada"]);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = environment.build_command(&["backup", "-"]).stdout(writer).output().unwrap();
    assert!(!output.status.success());
    assert_contains(decode_stderr(&output), "the archive is incomplete");
}
