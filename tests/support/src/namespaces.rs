//! Running a test in private network, mount and PID namespaces.

use std::{env, thread};

use nix::unistd::Uid;

use crate::command::isolated_command;

/// Set in the child process that runs the test body.
const CHILD_VARIABLE: &str = "TEST_IN_NAMESPACES";
/// The child's exit status after the test body returns. Status 0 could also mean that no test matched the name.
const BODY_COMPLETED_STATUS: i32 = 42;

/// The user that the test body runs as.
#[derive(Clone, Copy)]
pub enum NamespaceUser {
    /// Root in a new user namespace, with no privilege over the host: it cannot set the clock or load modules.
    MappedRoot,
    /// Like `MappedRoot`, but with user ID 1000, for programs that would try to switch users as root.
    MappedUser,
    /// The current user, with all capabilities in the new namespaces. Real root stays root and can switch users.
    Current,
}

/// [`run_in_namespaces_as`] with [`NamespaceUser::MappedRoot`].
#[track_caller]
pub fn run_in_namespaces(test_body: impl FnOnce()) {
    run_in_namespaces_as(NamespaceUser::MappedRoot, test_body);
}

/// Re-executes the calling test in new network, mount and PID namespaces, and calls `test_body` there.
///
/// Call it once, from the test's own thread, as the test's only statement. The loopback interface starts down. Every
/// process and mount in the namespaces ends with the test.
#[track_caller]
pub fn run_in_namespaces_as(user: NamespaceUser, test_body: impl FnOnce()) {
    if env::var_os(CHILD_VARIABLE).is_some() {
        test_body();
        std::process::exit(BODY_COMPLETED_STATUS);
    }
    let mut unshare = isolated_command("unshare");
    unshare.args(match user {
        NamespaceUser::MappedRoot => &["--map-root-user"][..],
        NamespaceUser::MappedUser => &["--map-user=1000", "--map-group=1000", "--keep-caps"],
        NamespaceUser::Current if Uid::effective().is_root() => &[],
        NamespaceUser::Current => &["--map-current-user", "--keep-caps"],
    });
    unshare.args(["--net", "--mount", "--pid", "--kill-child", "--mount-proc"]);
    // The shell stays as PID 1 and reaps orphans. `ip` and similar tools may be in /usr/sbin.
    unshare.args(["sh", "-c", r#"PATH=$PATH:/usr/sbin "$@"; exit $?"#, "sh"]).arg(env::current_exe().unwrap());
    unshare.args(["--include-ignored", "--nocapture", "--quiet", "--exact"]).args(thread::current().name());
    let status = unshare.env(CHILD_VARIABLE, "1").status().expect("cannot run unshare; install util-linux");
    assert_eq!(status.code(), Some(BODY_COMPLETED_STATUS), "the test did not complete in its namespaces");
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::find_live_process;

    #[test]
    fn body_runs_in_new_pid_namespace() {
        run_in_namespaces(|| {
            assert!(Uid::effective().is_root());
            assert_eq!(find_live_process(nix::unistd::getpid()).unwrap().parent.as_raw(), 1);
        });
    }
}
