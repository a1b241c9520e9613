//! Other processes' files in `/proc`, and the metadata of files that a server may not write.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
};

use super::python_server::*;
use crate::support::*;

#[tokio::test]
async fn server_reads_proc_files_of_its_own_processes_only() {
    let config = build_python_table("a", &["--token=secret-123456"]) + "network = 'any'";
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway();
    let other_pid =
        connect_user(&environment, &gateway, "ada").await.run_python("a", "os.getpid()").await;
    let bob = connect_user(&environment, &gateway, "bob").await;
    let setup = format!(
        "
other = {other_pid}
child = subprocess.Popen(['cat'], stdin=subprocess.PIPE)
os.symlink(f'/proc/{{other}}/cmdline', 'link')
os.chdir('/proc')
open('/proc/self/cmdline').read() == open(f'/proc/{{os.getpid()}}/cmdline').read()"
    );
    assert_eq!(bob.run_python("a", &setup).await, "True");

    let try_open =
        async |path: &str| bob.run_python("a", &format!("get_errno(open, f'{path}')")).await;
    for path in [
        "/proc/self/maps",
        "/proc/self/exe",
        "/proc/thread-self/stat",
        "/proc/{child.pid}/cmdline",
        "self/status",
        "/proc/meminfo",
        "/proc/sys/kernel/osrelease",
        "/proc/mounts",
        "/proc/net/dev",
    ] {
        assert_eq!(try_open(path).await, "ok", "{path}");
    }
    for path in [
        "/proc/{other}/cmdline",
        "/proc/{other}/task/{other}/cmdline",
        "/proc/{other}/environ",
        "/proc/{os.getppid()}/cmdline",
        &format!("/proc/{}/cmdline", gateway.process.0.id()),
        "{other}/cmdline",
        "/proc/self/../{other}/cmdline",
        "/proc/sys/../{other}/cmdline",
        "/proc/self/root/proc/{other}/cmdline",
        "/proc/self/cwd/{other}/cmdline",
        "{os.environ[\"HOME\"]}/link",
    ] {
        assert_eq!(try_open(path).await, "EACCES", "{path}");
    }
}

/// Each changes the file at `path`. `descriptor` is open for reading, and `directory` is its parent.
const METADATA_CALLS: &str = "
import fcntl
libc = ctypes.CDLL(None, use_errno=True)
def call_c(function, *args):
    if function(*args) != 0: raise OSError(ctypes.get_errno(), '')
def change_metadata(path):
    descriptor = os.open(path, os.O_RDONLY)
    directory = os.open(os.path.dirname(path), os.O_PATH)
    name = os.path.basename(path)
    link = f'link-{descriptor}'
    os.symlink(path, link)
    results = []
    for target, options in [
        (path, {}), (link, {}), (descriptor, {}), (f'/proc/self/fd/{descriptor}', {}),
        (name, {'dir_fd': directory}), (path, {'follow_symlinks': False}),
    ]:
        results.append(get_errno(os.chmod, target, 0o666, **options))
        results.append(get_errno(os.chown, target, os.getuid(), -1, **options))
        results.append(get_errno(os.utime, target, **options))
        results.append(get_errno(os.utime, target, (1, 2), **options))
        if 'dir_fd' not in options:
            results.append(get_errno(os.setxattr, target, 'user.a', b'b', **options))
            results.append(get_errno(os.removexattr, target, 'user.a', **options))
    results.append(get_errno(os.truncate, path, 1))
    results.append(get_errno(call_c, libc.syscall, 452, descriptor, b'', 0o640, 0x1000))
    if os.uname().machine == 'x86_64':
        times = (ctypes.c_long * 4)(1, 2, 3, 4)
        results.append(get_errno(call_c, libc.syscall, 132, path.encode(), times))
        results.append(get_errno(call_c, libc.syscall, 235, path.encode(), times))
        results.append(get_errno(call_c, libc.syscall, 261, directory, name.encode(), times))
    get_errno(os.utime, path, ns=(5, 6))
    # An older kernel, container profile or file system lacks some of the calls.
    return set(results) - {'ENOSYS', 'ENOTSUP'}
0";

#[tokio::test]
async fn server_changes_metadata_of_writable_files_only() {
    let config = build_python_table("a", &[]) + "read_paths = ['docs']\nwrite_paths = ['logs']";
    let environment = TestEnvironment::new(&config).await.with_sqlite();
    fs::create_dir(environment.resolve_path("docs")).unwrap();
    let readable = environment.resolve_path("docs/file");
    let writable = environment.resolve_path("logs/file");
    for path in [&readable, &writable] {
        fs::write(path, "text").unwrap();
    }
    let get_change_time =
        || fs::metadata(&readable).map(|file| (file.ctime(), file.ctime_nsec())).unwrap();
    let change_time = get_change_time();
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    client.run_python("a", METADATA_CALLS).await;

    assert_eq!(
        client.run_python("a", &format!("change_metadata({readable:?})")).await,
        "{'EPERM'}"
    );
    let truncate = format!("get_errno(os.open, {readable:?}, os.O_RDONLY | os.O_TRUNC)");
    assert_eq!(client.run_python("a", &truncate).await, "EACCES");
    let set_flags = format!("get_errno(fcntl.ioctl, open({readable:?}), 0x40086602, bytes(8))");
    assert_eq!(client.run_python("a", &set_flags).await, "EPERM");
    assert_eq!(get_change_time(), change_time);
    for name in ["data", "data/gateway.db", "data/secret.key", "gateway.toml"] {
        let code = format!("get_errno(os.chmod, {:?}, 0o777)", environment.resolve_path(name));
        assert_eq!(client.run_python("a", &code).await, "EPERM", "{name}");
    }

    assert_eq!(client.run_python("a", &format!("change_metadata({writable:?})")).await, "{'ok'}");
    let metadata = fs::metadata(&writable).unwrap();
    assert_eq!((metadata.mode() & 0o600, metadata.len(), metadata.mtime_nsec()), (0o600, 1, 6));
    let unnamed_file = "get_errno(os.fchmod, os.memfd_create('a'), 0o600)";
    assert_eq!(client.run_python("a", unnamed_file).await, "ok");
}

#[tokio::test]
async fn startup_repairs_and_reports_loose_modes() {
    let environment = TestEnvironment::new("").await.with_sqlite();
    environment.start_gateway().stop();
    assert!(!environment.read_log().contains("had mode"));
    let paths = ["data/gateway.db", "data/secret.key"].map(|name| environment.resolve_path(name));
    for path in &paths {
        fs::set_permissions(path, Permissions::from_mode(0o666)).unwrap();
    }
    let _gateway = environment.start_gateway();
    for path in &paths {
        assert_eq!(fs::metadata(path).unwrap().mode() & 0o777, 0o600);
        assert_contains(environment.read_log(), &format!("{} had mode 0666", path.display()));
    }
}

/// Inside the sandbox, seccomp notifications are unavailable, as they are in some containers.
#[tokio::test]
async fn system_without_seccomp_notifications_is_detected() {
    let binary = env!("CARGO_BIN_EXE_gateway");
    let environment = TestEnvironment::new(&build_python_table("a", &[binary])).await;
    assert!(!environment.run_checked_command(&["check"]).contains("serve only admins"));
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let code = format!(
        "
with open('gateway.toml', 'w') as file: file.write('servers.a.command = \"sh\"')
subprocess.getoutput('{binary} check --profile web')"
    );
    assert_contains(client.run_python("a", &code).await, "serve only admins");
}
