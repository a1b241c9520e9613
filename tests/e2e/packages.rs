//! Downloading packages, and keeping what servers write into them, with a mock `npx`.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use rustix::process::Signal;
use serde_json::json;

use crate::{credentials::TestUser, support::*};

/// Installs `NAME@VERSION` in npm's layout, and runs it. Like `npx`, it trusts a directory that
/// exists. It pauses halfway while `logs/paused` exists. The server creates a key in its package at
/// its first start.
const MOCK_NPX_SCRIPT: &str = r#"#!/bin/sh
set -e
while [ "${1#-}" != "$1" ]; do [ "$1" = --prefix ] && shift; shift; done
name=${1%@*} version=${1#*@}
root=$npm_config_cache/_npx/$name-$version
modules=$root/node_modules
if [ ! -d "$root" ]; then
    mkdir -p "$modules/$name/v$version" "$modules/dependency" "$modules/.bin"
    echo "download $1" >> "$LOGS/npx.log"
    echo "$NPM_CONFIG_REGISTRY" > "$LOGS/registry"
    while [ -e "$LOGS/paused" ]; do sleep 0.05; done
    head -c 1000000 /dev/zero > "$modules/dependency/index.js"
    cd "$modules/$name"
    echo "{\"name\": \"$name\", \"bin\": \"main\"}" > package.json
    echo "code $version" > index.js
    echo "initial $version" > initial.json
    cat > main <<'MAIN'
#!/bin/sh
set -e
cd "$(dirname "$(realpath "$0")")"
[ -e key ] || echo "$$" > key
[ -z "$WRITES_DEPENDENCY" ] || echo started >> ../dependency/starts
[ -z "$TOKEN" ] || echo "$TOKEN" > token
[ "$TOKEN" != not-connected ]
exec "$FIXTURE"
MAIN
    chmod +x main
    ln -s "../$name/main" "$modules/.bin/$name"
    echo "{\"dependencies\": {\"$name\": \"$version\"}}" > "$root/package.json"
    echo "{}" > "$root/package-lock.json"
    # File times have the resolution of a scheduler tick.
    sleep 0.05
fi
exec "$modules/.bin/$name"
"#;

async fn create_environment() -> TestEnvironment {
    let environment = TestEnvironment::new("").await;
    fs::create_dir(environment.resolve_path("bin")).unwrap();
    fs::write(environment.resolve_path("npx.sh"), MOCK_NPX_SCRIPT).unwrap();
    // Another thread's fork could inherit a descriptor of this process, and make the script "busy".
    let mut copy = std::process::Command::new("cp");
    assert!(
        copy.arg(environment.resolve_path("npx.sh"))
            .arg(environment.resolve_path("bin/npx"))
            .status()
            .unwrap()
            .success()
    );
    fs::set_permissions(environment.resolve_path("bin/npx"), fs::Permissions::from_mode(0o755))
        .unwrap();
    environment
}

/// A `[servers.<name>]` table. More keys may follow it.
fn build_table(environment: &TestEnvironment, name: &str, command_line: &[&str]) -> String {
    let path = format!("{}:/usr/bin:/bin", environment.resolve_path("bin").display());
    format!(
        "[servers.{name}]\ncommand = {:?}\nargs = {:?}\nread_paths = [{fixture:?}]\n\
         write_paths = [\"logs\"]\nenv.PATH = {path:?}\nenv.LOGS = {:?}\nenv.FIXTURE = {fixture:?}\n",
        command_line[0],
        &command_line[1..],
        environment.resolve_path("logs"),
        fixture = get_fixture_binary_path(),
    )
}

fn configure_package(environment: &TestEnvironment, package: &str, more_keys: &str) {
    environment
        .write_config(&(build_table(environment, "mock", &["npx", "-y", package]) + more_keys));
}

/// Runs `command` in the server's own package directory.
async fn run_shell(client: &Client, command: &str) -> String {
    client.call_tool_text("mock__shell", json!({ "command": command })).await
}

/// The same as the admin user, in a gateway that is started and stopped for it.
async fn run_once(environment: &TestEnvironment, command: &str) -> String {
    let gateway = environment.start_gateway();
    let output = run_shell(&gateway.connect_client(ProtocolMode::Legacy).await, command).await;
    gateway.stop();
    output
}

async fn connect_user(environment: &TestEnvironment, gateway: &Gateway, user: &str) -> Client {
    gateway.connect_with_key(&environment.run_checked_command(&["key", "create", user])).await
}

/// Does not follow symlinks.
fn list_files(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory).into_iter().flatten().map(Result::unwrap) {
        let file_type = entry.file_type().unwrap();
        if file_type.is_dir() {
            files.extend(list_files(&entry.path()));
        } else if file_type.is_file() {
            files.push(entry.path());
        }
    }
    files
}

fn find_files_containing(directory: &Path, text: &str) -> Vec<PathBuf> {
    let mut files = list_files(directory);
    files.retain(|path| fs::read_to_string(path).is_ok_and(|content| content.contains(text)));
    files
}

fn list_directories(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_dir()).collect()
}

fn list_downloads(environment: &TestEnvironment) -> Vec<PathBuf> {
    list_directories(&environment.resolve_path("data/packages"))
        .iter()
        .flat_map(|path| list_directories(path))
        .collect()
}

fn set_age(path: &Path, age: Duration) {
    fs::File::open(path).unwrap().set_modified(SystemTime::now() - age).unwrap();
}

#[tokio::test]
async fn data_persists_across_restarts_and_version_argument_and_runner_changes() {
    let environment = create_environment().await;
    configure_package(&environment, "notes@1", "");
    let write = "mkdir -p a/empty; echo saved > a/data; echo edited > initial.json; cat key";
    let key = run_once(&environment, write).await;
    for (command_line, version) in [
        (&["npx", "-y", "notes@1"][..], 1),
        (&["npx", "-y", "notes@1", "--verbose"], 1),
        (&["npx", "-y", "notes@2"], 2),
        (&["sh", "-c", "npx -y notes@3"], 3),
        (&["npx", "-y", "notes@1"], 1),
    ] {
        environment.write_config(&build_table(&environment, "mock", command_line));
        assert_eq!(
            run_once(&environment, "ls a/empty; cat a/data initial.json index.js key").await,
            format!("saved\nedited\ncode {version}\n{key}"),
            "{command_line:?}"
        );
    }
    assert_eq!(environment.read_events("npx", "download").len(), 4);
}

#[tokio::test]
async fn data_without_location_in_new_version_is_retained_and_logged() {
    let environment = create_environment().await;
    configure_package(&environment, "notes@1", "");
    run_once(&environment, "echo patched > index.js; echo saved > v1/data").await;

    configure_package(&environment, "notes@2", "");
    assert_eq!(run_once(&environment, "cat index.js").await, "code 2");
    let [patched] = &find_files_containing(&environment.resolve_path("data"), "patched")[..] else {
        panic!()
    };
    let conflict_directory =
        patched.ancestors().find(|path| path.parent().unwrap().ends_with("conflicts"));
    assert_contains(environment.read_log(), conflict_directory.unwrap().to_str().unwrap());
    assert_contains(environment.read_log(), "notes/v1/data");

    configure_package(&environment, "other@1", "");
    assert_eq!(run_once(&environment, "ls v1").await, "");
    configure_package(&environment, "notes@1", "");
    assert_eq!(run_once(&environment, "cat v1/data").await, "saved");
}

#[tokio::test]
async fn users_share_neither_writes_nor_download_run_state() {
    for (more_keys, is_dependency_writable) in
        [("", false), ("sandbox = false", true), ("env.WRITES_DEPENDENCY = '1'", true)]
    {
        let environment = create_environment().await;
        configure_package(&environment, "notes@1", more_keys);
        let gateway = environment.start_gateway();
        let ada = connect_user(&environment, &gateway, "ada").await;
        let write =
            "echo private | tee -a data initial.json ../dependency/index.js ../dependency/data";
        let output = run_shell(&ada, write).await;
        assert_eq!(output.contains("Permission denied"), !is_dependency_writable, "{output}");

        let bob = connect_user(&environment, &gateway, "bob").await;
        assert_eq!(run_shell(&bob, "grep -Rl private ..").await, "", "{more_keys}");
        assert_ne!(run_shell(&ada, "cat key").await, run_shell(&bob, "cat key").await);
        assert!(
            !list_files(&environment.resolve_path("data/packages"))
                .iter()
                .any(|path| path.ends_with("key"))
        );
        let copies = list_files(&environment.resolve_path("data/instances"));
        let has_copied_dependency = copies.iter().any(|path| path.ends_with("dependency/index.js"));
        assert_eq!(has_copied_dependency, is_dependency_writable);
        gateway.stop();

        configure_package(&environment, "notes@2", more_keys);
        let gateway = environment.start_gateway();
        let ada = connect_user(&environment, &gateway, "ada").await;
        let output = run_shell(&ada, "cat ../dependency/data").await;
        assert_eq!(output == "private", is_dependency_writable, "{output}");
    }
}

#[tokio::test]
async fn backup_includes_data_and_omits_package() {
    let source = create_environment().await;
    configure_package(&source, "notes@1", "sandbox = false");
    let key = run_once(&source, "echo saved > data; echo patched > index.js; cat key").await;
    source.run_checked_command(&["backup", "backup.tgz"]);

    let target = create_environment().await;
    fs::create_dir(target.resolve_path("data")).unwrap();
    fs::copy(source.resolve_path("data/secret.key"), target.resolve_path("data/secret.key"))
        .unwrap();
    fs::copy(source.resolve_path("admin.key"), target.resolve_path("admin.key")).unwrap();
    target.run_checked_command(&["restore", source.resolve_path("backup.tgz").to_str().unwrap()]);
    let restored = list_files(&target.resolve_path("data/instances"));
    assert!(
        !restored
            .iter()
            .any(|path| path.ends_with("main") || path.ends_with("dependency/index.js"))
    );

    configure_package(&target, "notes@1", "");
    assert_eq!(
        run_once(&target, "cat data index.js initial.json key").await,
        format!("saved\npatched\ninitial 1\n{key}")
    );
}

#[tokio::test]
async fn symlinks_are_migrated_backed_up_and_purged_without_being_followed() {
    let environment = create_environment().await;
    let outside = environment.resolve_path("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("file"), "not the server's").unwrap();
    configure_package(&environment, "notes@1", "");
    let gateway = environment.start_gateway();
    let write = format!(
        "echo private > data; mkfifo fifo; ln -s {outside:?} link; ln -s {outside:?} v2; \
         ln -sf {outside:?}/file initial.json"
    );
    assert_eq!(run_shell(&connect_user(&environment, &gateway, "ada").await, &write).await, "");
    gateway.stop();

    configure_package(&environment, "notes@2", "");
    let gateway = environment.start_gateway();
    let ada = connect_user(&environment, &gateway, "ada").await;
    assert_eq!(run_shell(&ada, "readlink link").await, outside.to_str().unwrap());
    environment.run_checked_command(&["backup", "backup.tgz"]);
    let target = TestEnvironment::new("").await;
    fs::create_dir(target.resolve_path("data")).unwrap();
    fs::copy(environment.resolve_path("data/secret.key"), target.resolve_path("data/secret.key"))
        .unwrap();
    target.run_checked_command(&[
        "restore",
        environment.resolve_path("backup.tgz").to_str().unwrap(),
    ]);
    for instances in
        [environment.resolve_path("data/instances"), target.resolve_path("data/instances")]
    {
        assert_eq!(find_files_containing(&instances, "private").len(), 1);
        assert!(find_files_containing(&instances, "not the server's").is_empty());
    }

    environment.run_checked_command(&["user", "purge", "ada"]);
    assert!(
        find_files_containing(&environment.resolve_path("data/instances"), "private").is_empty()
    );
    assert_eq!(list_files(&outside), find_files_containing(&outside, "not the server's"));
    assert_eq!(list_files(&outside).len(), 1);
}

#[tokio::test]
async fn interrupted_migration_is_repeated() {
    let environment = create_environment().await;
    configure_package(&environment, "notes@1", "");
    run_once(&environment, "echo saved > data").await;
    let copy = environment.resolve_path("data/instances/.packages/mock/user-admin");
    // The states before, between and after the two renames.
    for (version, complete, partial) in
        [(2, "current", "next"), (3, "previous", "next"), (3, "current", "previous")]
    {
        fs::rename(copy.join("current"), copy.join(complete)).unwrap();
        fs::create_dir_all(copy.join(partial).join("cache/npm")).unwrap();
        configure_package(&environment, &format!("notes@{version}"), "");
        assert_eq!(
            run_once(&environment, "cat data index.js").await,
            format!("saved\ncode {version}")
        );
        assert_eq!(list_directories(&copy), [copy.join("current")]);
    }
}

#[tokio::test]
async fn cleanup_removes_unused_package_but_not_its_data() {
    let environment = create_environment().await;
    configure_package(&environment, "notes@1", "");
    run_once(&environment, "echo saved > data").await;
    let [installation] = &list_downloads(&environment)[..] else { panic!() };
    set_age(installation, Duration::from_hours(31 * 24));
    environment.write_config("");
    let gateway = environment.start_gateway();
    wait_until("the package was removed", async || !installation.exists()).await;
    gateway.stop();

    configure_package(&environment, "notes@1", "");
    assert_eq!(
        run_once(&environment, "cat data; wc -c < ../dependency/index.js").await,
        "saved\n1000000"
    );
}

#[tokio::test]
async fn session_files_are_removed_only_under_session_retention_ms() {
    let environment = create_environment().await;
    configure_package(&environment, "notes@1", "isolation = 'session'");
    let gateway = environment.start_gateway();
    let mut copies = Vec::new();
    for command in ["echo saved > data", "rm key; echo saved > ~/data", "rm key; mkdir ~/empty"] {
        let command = format!("{command}; basename $HOME");
        let name = run_shell(&gateway.connect_client(ProtocolMode::Legacy).await, &command).await;
        copies.push(environment.resolve_path("data/instances/.packages/mock").join(name));
    }
    gateway.stop();
    let directories = list_directories(&environment.resolve_path("data/instances/mock"));
    for directory in &directories {
        set_age(directory, Duration::from_hours(25));
    }
    // Packages are cleaned up last, so the removal of this one marks the end of the cleanup.
    let stale_download = environment.resolve_path("data/packages/removed-server/download");
    fs::create_dir_all(&stale_download).unwrap();
    set_age(&stale_download, Duration::from_hours(1));

    let gateway = environment.start_gateway();
    wait_until("the cleanup ended", async || !stale_download.exists()).await;
    assert_eq!(copies.iter().map(|path| path.exists()).collect::<Vec<_>>(), [true, true, false]);
    assert_eq!(
        find_files_containing(&environment.resolve_path("data/instances"), "saved").len(),
        2
    );
    gateway.stop();

    configure_package(
        &environment,
        "notes@1",
        "isolation = 'session'\nsession_retention_ms = 86400000",
    );
    let _gateway = environment.start_gateway();
    wait_until("only the catalog instance's directory was left", async || {
        list_directories(&environment.resolve_path("data/instances/mock")).len() == 1
    })
    .await;
    assert!(!copies.iter().any(|copy| copy.exists()));
}

#[tokio::test]
async fn timed_out_download_is_discarded_and_names_its_setting() {
    for more_keys in ["", "env.TOKEN = '${user:TOKEN}'"] {
        let environment = create_environment().await;
        fs::write(environment.resolve_path("logs/paused"), "").unwrap();
        configure_package(
            &environment,
            "notes@1",
            &format!("first_start_timeout_ms = 1000\n{more_keys}"),
        );
        let gateway = environment.start_gateway();
        if !more_keys.is_empty() {
            let mut ada = TestUser::new(&environment, &gateway, "ada").await;
            ada.submit_connect_form("mock", &[("secret.TOKEN", "token of ada")]).await;
        }
        let expected = "downloading and starting its package exceeded `first_start_timeout_ms`";
        wait_until("the download timed out", async || environment.read_log().contains(expected))
            .await;
        gateway.stop();
        assert!(list_downloads(&environment).is_empty(), "{more_keys}");

        fs::remove_file(environment.resolve_path("logs/paused")).unwrap();
        configure_package(&environment, "notes@1", "");
        assert_eq!(run_once(&environment, "cat index.js").await, "code 1");
    }
}

#[tokio::test]
async fn download_of_killed_gateway_is_not_reused() {
    let environment = create_environment().await;
    fs::write(environment.resolve_path("logs/paused"), "").unwrap();
    configure_package(&environment, "notes@1", "");
    let gateway = environment.start_gateway();
    environment.wait_for_event("npx", "download").await;
    gateway.process.send_signal(Signal::KILL);
    drop(gateway);
    // Release 0.1.0 could leave this beside an incomplete download.
    let [download] = &list_downloads(&environment)[..] else { panic!() };
    fs::create_dir_all(download.with_file_name("original/npm/_npx/notes-1")).unwrap();
    fs::write(download.with_file_name("installed"), "").unwrap();

    fs::remove_file(environment.resolve_path("logs/paused")).unwrap();
    assert_eq!(run_once(&environment, "cat index.js").await, "code 1");
    assert_eq!(environment.read_events("npx", "download").len(), 2);
}

#[tokio::test]
async fn downloads_queue_without_consuming_their_timeout() {
    let environment = create_environment().await;
    fs::write(environment.resolve_path("logs/paused"), "").unwrap();
    let build_server = |name: &str| build_table(&environment, name, &["npx", &format!("{name}@1")]);
    let blocking: String = ["a", "b", "c", "d"].map(build_server).concat();
    environment.write_config(&blocking);
    let gateway = environment.start_gateway();
    wait_until("four downloads began", async || {
        environment.read_events("npx", "download").len() == 4
    })
    .await;

    let queued = build_server("mock") + "first_start_timeout_ms = 4000\npromote_after_ms = 60000\n";
    environment.reload_config(&(blocking + &queued)).await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let release = async {
        tokio::time::sleep(Duration::from_millis(4500)).await;
        assert_eq!(environment.read_events("npx", "download").len(), 4);
        fs::remove_file(environment.resolve_path("logs/paused")).unwrap();
    };
    let call = async {
        wait_until("the queued server was listed", async || {
            client.with_path("/mcp/direct").is_tool_listed("mcp__mock__shell").await
        })
        .await;
        run_shell(&client, "cat index.js").await
    };
    assert_eq!(tokio::join!(call, release).0, "code 1");
    assert!(
        !environment.read_log().contains("first_start_timeout_ms"),
        "{}",
        environment.read_log()
    );
}

#[tokio::test]
async fn two_gateway_processes_download_package_once() {
    let environment = create_environment().await;
    fs::write(environment.resolve_path("logs/paused"), "").unwrap();
    configure_package(&environment, "notes@1", "");
    let first = environment.start_gateway();
    environment.wait_for_event("npx", "download").await;
    let second = environment.start_gateway();
    fs::remove_file(environment.resolve_path("logs/paused")).unwrap();
    for (gateway, user) in [(&second, "ada"), (&first, "bob")] {
        let client = connect_user(&environment, gateway, user).await;
        assert_eq!(run_shell(&client, "cat index.js").await, "code 1");
    }
    assert_eq!(environment.read_events("npx", "download").len(), 1);
}

#[tokio::test]
async fn per_user_server_is_installed_despite_failing_without_credential() {
    let environment = create_environment().await;
    configure_package(&environment, "notes@1", "env.TOKEN = '${user:TOKEN}'");
    let gateway = environment.start_gateway();
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    ada.submit_connect_form("mock", &[("secret.TOKEN", "token of ada")]).await;
    assert_eq!(run_shell(&ada.client, "cat index.js").await, "code 1");
    assert_eq!(environment.read_events("npx", "download").len(), 1);
    assert!(
        find_files_containing(&environment.resolve_path("data/packages"), "token of ada")
            .is_empty()
    );
}

#[tokio::test]
async fn only_download_run_inherits_mirror_credentials() {
    let mut environment = create_environment().await;
    let mirror_url = "https://operator:mirror-password@mirror.example/npm";
    environment.set_env("NPM_CONFIG_REGISTRY", mirror_url);
    configure_package(&environment, "notes@1", "");
    let serving_url = run_once(&environment, "echo $NPM_CONFIG_REGISTRY").await;
    assert_eq!(serving_url.trim(), "https://mirror.example/npm");
    let download_url = fs::read_to_string(environment.resolve_path("logs/registry")).unwrap();
    assert_eq!(download_url.trim(), mirror_url);
}
