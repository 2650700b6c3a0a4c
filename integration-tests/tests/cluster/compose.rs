//! The repository's docker-compose.yml, on base images that are made here.

use std::process::Command;
use tensortier_client::NamespaceKind::{Cache, Retained};
use tensortier_client::*;
use tensortier_integration_tests::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn output(command: &mut Command) -> Result<String, CommandError> {
    let output = command.current_dir(ROOT).output()?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() {
        Ok(text(&output.stdout))
    } else {
        let said = text(&output.stdout) + &text(&output.stderr);
        Err(CommandError::Failed { status: output.status, output: said })
    }
}

fn docker(args: &[&str]) -> Result<String, CommandError> {
    output(Command::new("docker").args(args))
}

struct Project {
    name: String,
    host: String,
    /// A copy of the compose file, whose owner the test can change.
    dir: tempfile::TempDir,
}

impl Project {
    fn compose(&self, args: &[&str]) -> Result<String, CommandError> {
        let plugin = docker(&["compose", "version"]).is_ok();
        let mut compose = Command::new(if plugin { "docker" } else { "docker-compose" });
        compose.args(plugin.then_some("compose")).args(["--project-name", &self.name]);
        compose.arg("--file").arg(self.dir.path().join("docker-compose.yml")).args(args);
        compose
            .env("BUILD_IMAGE", format!("{}-build", self.name))
            .env("RUN_IMAGE", format!("{}-run", self.name));
        output(
            compose
                .env("TENSORTIER_HOST", &self.host)
                .env("TENSORTIER_DRAM_CAPACITY", "64M")
                .env("TENSORTIER_FILE_CAPACITY", "64M"),
        )
    }

    async fn up(&self) {
        self.compose(&["up", "--detach"]).unwrap_or_else(|error| panic!("{error}"));
        let ids = self.compose(&["ps", "--quiet"]).unwrap();
        let inspect = [
            vec!["inspect", "--format", "{{.State.Health.Status}} {{.Config.User}}"],
            ids.lines().collect(),
        ]
        .concat();
        eventually("all are healthy", async || {
            docker(&inspect).unwrap() == "healthy 10001:10001\n".repeat(4)
        })
        .await;
    }

    async fn connect(&self, transport: Transport, kind: NamespaceKind) -> Client {
        Client::connect(&[format!("{}:7400", self.host)], options(transport, kind)).await.unwrap()
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.compose(&["logs", "--tail", "10"]).unwrap_or_default());
        }
        let _ = self.compose(&["down", "--volumes", "--rmi", "local", "--timeout", "1"]);
        let _ = docker(&["rmi", &format!("{}-run", self.name), &format!("{}-build", self.name)]);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs a Docker engine; `make test-compose` runs it"]
async fn only_the_owner_of_the_file_gets_in_and_the_data_outlives_the_containers() {
    let project = Project {
        name: format!("tensortier-test-{}", std::process::id()),
        host: free_address().ip().to_string(),
        dir: tempfile::tempdir().unwrap(),
    };
    let file = project.dir.path().join("docker-compose.yml");
    let text = std::fs::read_to_string(format!("{ROOT}/docker-compose.yml")).unwrap();
    std::fs::write(&file, text.replace("context: .", &format!("context: {ROOT}"))).unwrap();
    output(
        Command::new(format!("{ROOT}/tools/local-images"))
            .arg(&project.name)
            .arg(command().get_program()),
    )
    .unwrap();
    project.up().await;
    let retained = project.connect(Transport::Auto, Retained).await;
    let keys = keys("k", 100);
    assert_eq!(retained.transport(), Transport::Tcp);
    assert_eq!(store(&retained, &keys, 1, 50 * KIB).await, [Status::Ok; 100]);
    assert_eq!(
        store(&project.connect(Transport::Quic, Cache).await, &keys, 2, KIB).await,
        [Status::Ok; 100]
    );

    project
        .compose(&["up", "--detach", "--no-deps", "--force-recreate", "node-a", "node-b", "node-c"])
        .unwrap();
    project.up().await;
    // A node that has only its files would have to read the values from there.
    assert_eq!(tiers(&retained, &keys).await, [Some(Tier::Dram); 100]);

    let address = format!("{}:7400", project.host);
    let list_as_other_user =
        || run_as_other_user(None, &["ls", "--namespace", "cache", "--address", &address]);
    let has_other_user = can_change_user();
    if has_other_user {
        assert!(list_as_other_user().unwrap_err().output().contains("access is denied"));
        let url = format!("http://{}:7411/v1/stats", project.host);
        let curl = run_as_other_user(Some("curl"), &["--silent", "--noproxy", "*", &url]);
        assert!(curl.unwrap().contains("access is denied"));
        std::os::unix::fs::chown(&file, Some(OTHER_UID), None).unwrap();
    }

    project.compose(&["down"]).unwrap();
    project.up().await;
    assert!(!has_other_user || list_as_other_user().unwrap().contains("k99"));
    assert_holds(&project.connect(Transport::Auto, Retained).await, &keys, 1).await;
    assert_holds(&project.connect(Transport::Auto, Cache).await, &keys, 2).await;
}
