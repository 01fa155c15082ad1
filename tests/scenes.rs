//! Tests that share one set of brokers and nodes, and still pass or fail one by one.
//!
//! A *scene* is an async function that takes a *fixture*: the running brokers, nodes and proxies. A *group*
//! is a set-up function, which makes the fixture, and a list of scenes. [`scenes!`] declares a group, and
//! makes a `#[test]` for each scene.
//!
//! The first of a group's tests to start runs all its selected scenes, in the order of the list, and tears
//! the fixture down. Each test then reports the outcome of its own scene. A failed scene may leave anything
//! behind, so the remaining scenes get a new fixture.
//!
//! libtest starts tests in the order of their names, so its other threads soon hold tests of a group that is
//! already running. Instead of waiting, such a test runs a group that has not started yet. So
//! `--test-threads=N` keeps N fixtures busy, and never more.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, Once, OnceLock};

use futures::future::LocalBoxFuture;
use tandem_lab::Lab;

use crate::GROUPS;

/// Declares a group as a module, with a test named after each scene. Add the group to [`GROUPS`] too.
///
/// ```ignore
/// scenes! {
///     mod keys;                                // The tests are named keys::SCENE.
///     set_up: start;                           // async fn start(lab: Lab) -> Fixture
///     a_key_is_issued;                         // async fn a_key_is_issued(fixture: &mut Fixture)
///     a_key_is_revoked after a_key_is_issued;
/// }
/// ```
///
/// `after` names the earlier scenes that a scene builds on. Those run first on its fixture, even if they are
/// not selected, and if one of them fails the scene fails without running. Any other scene must pass both on
/// a new fixture and after the scenes above it.
macro_rules! scenes {
    (mod $group:ident; set_up: $set_up:ident; $($scene:ident $(after $($earlier:ident),+)?;)+) => {
        pub(crate) mod $group {
            use $crate::scenes::{Group, Scene};

            pub(crate) static GROUP: Group = Group::new(
                module_path!(),
                &[$(Scene { name: stringify!($scene), after: &[$($(stringify!($earlier)),+)?] }),+],
                |lab, plan| Box::pin(async move {
                    let fixture = &mut Box::pin(super::$set_up(lab)).await;
                    for name in plan {
                        $(if name == stringify!($scene) {
                            Box::pin(super::$scene(fixture)).await;
                        })+
                    }
                }),
            );

            $(#[test]
            fn $scene() {
                // A misspelt name after `after` does not compile.
                $($(let _ = $earlier;)+)?
                GROUP.report(stringify!($scene));
            })+
        }
    };
}
pub(crate) use scenes;

pub(crate) struct Scene {
    pub(crate) name: &'static str,
    /// The earlier scenes that this one builds on.
    pub(crate) after: &'static [&'static str],
}

/// Sets up a fixture in the lab, runs the named scenes on it, and drops it.
type RunScenes =
    for<'a> fn(Lab, &'a mut dyn Iterator<Item = &'static str>) -> LocalBoxFuture<'a, ()>;

/// For each scene's name: whether it passed, or the message of its failure.
type Outcomes = BTreeMap<&'static str, Result<(), String>>;

/// A panic that ended a fixture.
struct Failure {
    /// How many scenes had started on the fixture. Zero means that the set-up failed.
    started: usize,
    message: String,
}

pub(crate) struct Group {
    /// The module's path, from the crate's name on. The group's threads have this name too.
    path: &'static str,
    scenes: &'static [Scene],
    run_scenes: RunScenes,
    is_claimed: AtomicBool,
    outcomes: OnceLock<Outcomes>,
    /// The panics of the group's threads since its current fixture was set up.
    panics: Mutex<String>,
}

impl Group {
    pub(crate) const fn new(
        path: &'static str,
        scenes: &'static [Scene],
        run_scenes: RunScenes,
    ) -> Self {
        Self {
            path,
            scenes,
            run_scenes,
            is_claimed: AtomicBool::new(false),
            outcomes: OnceLock::new(),
            panics: Mutex::new(String::new()),
        }
    }

    /// The body of a scene's test. Panics if the scene failed.
    #[track_caller]
    pub(crate) fn report(&self, scene: &str) {
        let is_listed = GROUPS.iter().any(|group| group.path == self.path);
        assert!(is_listed, "add {}::GROUP to GROUPS in tests/main.rs", self.path);
        if !self.claim() {
            while self.outcomes.get().is_none()
                && let Some(other) = GROUPS.iter().find(|group| group.claim())
            {
                other.outcomes();
            }
        }
        if let Err(message) = &self.outcomes()[scene] {
            panic!("{message}");
        }
    }

    /// Returns true to the first caller alone, who must then run the group.
    fn claim(&self) -> bool {
        !self.is_claimed.swap(true, Ordering::Relaxed)
    }

    /// Runs the selected scenes, if there are any. If another thread is running them, waits for it.
    fn outcomes(&self) -> &Outcomes {
        self.outcomes.get_or_init(|| {
            let (_crate, module) = self.path.split_once("::").unwrap();
            let is_selected = |scene: &str| SELECTED_TESTS.contains(&format!("{module}::{scene}"));
            run_selected(self.scenes, is_selected, |plan| self.run_on_new_fixture(plan))
        })
    }

    /// Runs the scenes of `plan` until one panics.
    ///
    /// The fixture gets a thread of its own, and a panic unwinds through it, as in an ordinary test. The lab
    /// relies on both: it keeps its logs if it is dropped in a panic, and resets shared brokers when the thread
    /// ends.
    fn run_on_new_fixture(&self, plan: &[&'static str]) -> Result<(), Failure> {
        record_panics_of_groups();
        self.panics.lock().unwrap().clear();
        let (lab, started) = (crate::support::lab(), AtomicUsize::new(0));
        let logs = lab.dir().to_owned();
        let run = || {
            let mut runtime = tokio::runtime::Builder::new_multi_thread();
            let runtime = runtime.enable_all().thread_name(self.path).build().unwrap();
            let count = |_: &&str| _ = started.fetch_add(1, Ordering::Relaxed);
            runtime.block_on((self.run_scenes)(lab, &mut plan.iter().copied().inspect(count)));
        };
        let thread = std::thread::Builder::new().name(self.path.to_owned());
        std::thread::scope(|scope| thread.spawn_scoped(scope, run).unwrap().join()).map_err(|_| {
            let mut message = self.panics.lock().unwrap().clone();
            if logs.exists() {
                message += &format!("The logs are in {}", logs.display());
            }
            Failure { started: started.into_inner(), message }
        })
    }
}

/// The names of the tests that this process runs. libtest lists them itself, so every filter means the same
/// for scenes as for other tests.
static SELECTED_TESTS: LazyLock<BTreeSet<String>> = LazyLock::new(|| {
    let mut list = Command::new("/proc/self/exe");
    let output = list.arg("--list").args(std::env::args_os().skip(1)).output().unwrap();
    assert!(output.status.success(), "cannot list the selected tests: {output:?}");
    let lines = String::from_utf8(output.stdout).unwrap();
    lines.lines().filter_map(|line| line.strip_suffix(": test")).map(str::to_owned).collect()
});

/// Sends the panics of a group's threads to [`Group::panics`]. libtest would file them under whichever test
/// runs the group.
fn record_panics_of_groups() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let default_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let thread = std::thread::current();
            let Some(group) = GROUPS.iter().find(|group| thread.name() == Some(group.path)) else {
                return default_hook(panic);
            };
            let (mut text, backtrace) = (format!("{panic}\n"), Backtrace::capture());
            if backtrace.status() == BacktraceStatus::Captured {
                text += &backtrace.to_string();
            }
            *group.panics.lock().unwrap() += &text;
        }));
    });
}

/// Calls `run_on_new_fixture` until each selected scene has an outcome.
fn run_selected(
    scenes: &[Scene],
    is_selected: impl Fn(&str) -> bool,
    mut run_on_new_fixture: impl FnMut(&[&'static str]) -> Result<(), Failure>,
) -> Outcomes {
    let mut outcomes = Outcomes::new();
    loop {
        let mut pending = Vec::new();
        for name in scenes.iter().map(|scene| scene.name) {
            if !is_selected(name) || outcomes.contains_key(name) {
                continue;
            }
            let failed = with_prerequisites(scenes, &[name]).into_iter().find_map(|earlier| {
                let message = outcomes.get(earlier)?.as_ref().err()?;
                Some(format!("Not run: it builds on {earlier}, which {message}"))
            });
            match failed {
                Some(message) => _ = outcomes.insert(name, Err(message)),
                None => pending.push(name),
            }
        }
        if pending.is_empty() {
            return outcomes;
        }
        let plan = with_prerequisites(scenes, &pending);
        match run_on_new_fixture(&plan) {
            Ok(()) => outcomes.extend(plan.iter().map(|&name| (name, Ok(())))),
            Err(Failure { started: 0, message }) => {
                let failure = Err(format!("Not run: the set-up {message}"));
                outcomes.extend(pending.iter().map(|&name| (name, failure.clone())));
            }
            Err(Failure { started, message }) => {
                outcomes.extend(plan[..started - 1].iter().map(|&name| (name, Ok(()))));
                outcomes.insert(plan[started - 1], Err(message));
            }
        }
    }
}

/// Returns the `wanted` scenes and all that they build on, in the group's order.
fn with_prerequisites(scenes: &[Scene], wanted: &[&'static str]) -> Vec<&'static str> {
    let (mut missing, mut plan) = (BTreeSet::from_iter(wanted), Vec::new());
    for scene in scenes.iter().rev() {
        if missing.remove(&scene.name) {
            missing.extend(scene.after);
            plan.insert(0, scene.name);
        }
    }
    assert!(missing.is_empty(), "{missing:?} must come before the scenes that build on them");
    plan
}

mod tests {
    use super::*;

    const SCENES: &[Scene] = &[
        Scene { name: "a", after: &[] },
        Scene { name: "b", after: &["a"] },
        Scene { name: "c", after: &["b"] },
        Scene { name: "d", after: &[] },
        Scene { name: "e", after: &["a"] },
    ];

    /// Each fixture in turn fails once that many scenes have started. Returns the plan of each fixture, and
    /// the scenes that did not pass.
    fn run(selected: &str, failures: &[usize]) -> (String, String) {
        let mut plans = Vec::new();
        let outcomes = run_selected(
            SCENES,
            |name| selected.contains(name),
            |plan| {
                let failure = failures.get(plans.len());
                plans.push(plan.concat());
                failure.map_or(Ok(()), |&started| Err(Failure { started, message: String::new() }))
            },
        );
        assert!(selected.split_inclusive(|_| true).all(|name| outcomes.contains_key(name)));
        let failed = outcomes.iter().filter(|(_, outcome)| outcome.is_err());
        (plans.join(" "), failed.map(|(name, _)| *name).collect())
    }

    #[test]
    fn a_selected_scene_runs_with_what_it_builds_on_and_nothing_else() {
        assert_eq!(run("abcde", &[]), ("abcde".into(), "".into()));
        assert_eq!(run("c", &[]), ("abc".into(), "".into()));
        assert_eq!(run("d", &[]), ("d".into(), "".into()));
        assert_eq!(run("", &[]), ("".into(), "".into()));
    }

    #[test]
    fn a_failure_fails_what_builds_on_it_and_the_rest_get_a_new_fixture() {
        assert_eq!(run("abcde", &[2]), ("abcde ade".into(), "bc".into()));
        assert_eq!(run("c", &[1]), ("abc".into(), "ac".into()));
    }

    #[test]
    fn a_scene_that_fails_when_it_is_repeated_for_another_has_failed() {
        assert_eq!(run("abcde", &[4, 1]), ("abcde ae".into(), "ade".into()));
    }

    #[test]
    fn a_failed_set_up_is_not_tried_again() {
        assert_eq!(run("bd", &[0]), ("abd".into(), "bd".into()));
    }
}
