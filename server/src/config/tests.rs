use super::settings::SETTINGS;
use super::*;
use std::path::PathBuf;
use tracing::level_filters::LevelFilter;

const LOCAL: CheckOptions = CheckOptions { is_local: true, insecure: false };
const REMOTE: CheckOptions = CheckOptions { is_local: false, insecure: false };

fn check(source: &str, variables: &[(&str, &str)], flags: &[Flag<'_>]) -> Checked {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, source).unwrap();
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    Config::check(&Document::read(file.path()).unwrap(), &variables, flags, LOCAL)
}

fn load(source: &str, variables: &[(&str, &str)], flags: &[Flag<'_>]) -> Result<Config, Problems> {
    check(source, variables, flags).into_config()
}

fn remote(text: &str) -> Checked {
    Config::check(&Document::toml_or_json(text), &Variables::default(), &[], REMOTE)
}

#[test]
fn flags_override_variables_which_override_the_file() {
    let source =
        "\u{feff}[dram]\r\ncapacity = 1048576\r\nmax_objects = 1_000\r\n[node]\r\nid = 'a'\r\n";
    let variables = [("TENSORTIER_DRAM_CAPACITY", "2M"), ("TENSORTIER_NODE_ID", "b")];
    let capacity = |variables, flags| load(source, variables, flags).unwrap().dram_capacity.0;
    assert_eq!(capacity(&[], &[]), 1 << 20);
    assert_eq!(capacity(&variables, &[]), 2 << 20);
    assert_eq!(capacity(&[("TENSORTIER_DRAM", "4M")], &[]), 4 << 20);
    assert_eq!(
        capacity(&variables, &[Flag { name: "--dram", setting: "dram.capacity", value: "3 mib" }]),
        3 << 20
    );
    let config = load(source, &variables, &[]).unwrap();
    assert_eq!((config.id.as_deref(), config.dram_max_objects), (Some("b"), 1000));
}

#[test]
fn a_variable_in_the_wrong_form_is_refused() {
    let token = "3f9a1c0e5b7d2468ace013579bdf2468";
    for (name, value, cause) in [
        ("TENSORTIER_QUOTAS", "a=1M b=1M", "with commas"),
        ("TENSORTIER_QUOTAS", "a=1M;b=1M", "with commas"),
        ("TENSORTIER_TOKEN", "/run/secrets/token", "it is a path"),
        ("TENSORTIER_TOKEN", "Cargo.toml", "it is a path"),
        ("TENSORTIER_TOKEN_FILE", token, "looks like a token"),
    ] {
        let message = load("", &[(name, value)], &[]).unwrap_err().to_string();
        assert!(message.contains(cause) && !message.contains(token), "{message}");
    }
    assert!(load("", &[("TENSORTIER_TOKEN", "/k3Jx9Qm2/Zp0aL7vB5n+w==")], &[]).is_ok());
}

#[test]
fn a_token_that_others_can_guess_or_read_gets_a_warning() {
    use std::os::unix::fs::PermissionsExt;
    let file = tempfile::NamedTempFile::new().unwrap();
    let warnings = |token: &str, mode| {
        std::fs::write(&file, token).unwrap();
        std::fs::set_permissions(&file, PermissionsExt::from_mode(mode)).unwrap();
        format!(
            "{:?}",
            check(&format!("security.token_file = {:?}", file.path()), &[], &[]).warnings
        )
    };
    assert!(warnings("a", 0o600).contains("guess"));
    assert!(warnings(&"a".repeat(32), 0o644).contains("chmod"));
    assert_eq!(warnings(&"a".repeat(32), 0o640), "[]");
}

#[test]
fn a_token_file_is_read_only_during_validation() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "a".repeat(32)).unwrap();
    let config = load(&format!("security.token_file = {:?}", file.path()), &[], &[]).unwrap();
    file.close().unwrap();
    assert!(config.node_token().unwrap().is_some());
}

#[test]
fn a_relative_path_is_resolved_against_the_configuration_file() {
    let config = check("security.token_file = 'token'", &[], &[]).config;
    assert_eq!(config.token_file, Some(std::env::temp_dir().join("token")));
}

#[test]
fn tiers_take_one_item_for_a_list_and_refuse_what_cannot_work() {
    let source = "[file]\npaths = '/a'\ncapacity = '1G'\nput_wait = 0\nflush_timeout = '1m 30s'";
    assert_eq!(load(source, &[], &[]).unwrap().file().unwrap().flush_timeout.as_secs(), 90);
    assert_eq!(
        load(source, &[("TENSORTIER_FILE_PATHS", "/a, /b")], &[]).unwrap().file.paths.len(),
        2
    );
    let config = load("file.flush_timeout = 3", &[], &[]).unwrap();
    assert!(config.file().is_none() && config.file.flush_timeout.as_secs() == 3);
    let cases = [
        ("file = { flush_timeout = 3, put_wait = 0 }", "file.paths: missing"),
        ("rdma.devices = ['mlx5_0', 'mlx5_1:one']", "\"mlx5_1:one\" is not an RDMA device"),
        ("[file]", "file.paths: missing"),
        ("[gpu]", "gpu.capacity: missing"),
        ("gpu = { device = -1, capacity = '1G' }", "gpu.device = -1: "),
        ("cluster.replicas = 0", "cluster.replicas = 0: the value"),
        ("node.advertise = '0.0.0.0:7400'", "cannot be advertised"),
        ("node.listen = '0.0.0.0'\ncluster.etcd = 'http://etcd'", "node.advertise: missing"),
        ("file = { paths = ['/a', '/a/'], capacity = '1G' }", "named twice"),
        ("file = { paths = ['/a', '/b'], capacity = '100K' }", "at least 128 KiB"),
        ("object = { endpoints = [], bucket = 'b' }", "object.endpoints = []: the number of items"),
        ("object = { endpoints = ['htps://s3'], bucket = 'b' }", "not an http(s) URL"),
        ("object = { endpoints = 's3:9000', bucket = 'b' }", "not an http(s) URL"),
        ("object = { endpoints = 'http://me:pw@s3', bucket = 'b' }", "user or a password"),
        ("object.endpoints = 'http://s3'", "object.bucket: missing"),
        ("presence = { cache = false, cache_only = true }", "needs presence.cache"),
        ("dram.capacity = 0", "dram.capacity = 0: the size must be from 4 KiB"),
        ("node.listen = '127.0.0.1:7401'", "node.listen = \"127.0.0.1:7401\": port 7401"),
        ("security.tls_key = 'k'", "security.tls_cert: missing"),
        ("security.client_ca_file = 'ca'", "security.tls_cert: missing"),
        ("security = { tls_cert = 'c', tls_key = 'k', allow_plaintext = 'rdma' }", "add \"tcp"),
        ("security = { tls_cert = 'c', tls_key = 'k' }\nrdma.enabled = true", "not encrypted"),
        ("file = { paths = ['x', './x'], capacity = '1G' }", "named twice"),
        ("node.advertise = '[::ffff:0.0.0.0]:7400'", "cannot be advertised"),
        ("node.peer_address = '255.255.255.255'", "cannot be advertised"),
        ("log.slow_request = '18446744073709551615s 1000000000ns'", "not a time"),
        ("quotas.a = 0", "quotas.a = 0: the size"),
        ("quotas.'team-*' = '1G'", "no pattern"),
        ("quotas.a.b = '1G'", "in quotes"),
        ("quotas = '1G'", "under [quotas]"),
        ("dram = '1G'", "write [dram]"),
        (r#"{"quotas": {"a": 1}, "quotas": {"a": 2}}"#, "quotas.a = 2: it is given twice"),
        ("node.id =\u{a0}'a'", "replace the character \\u{a0}"),
        ("```toml\n[node]\n```", "``` is not allowed"),
    ];
    for (source, cause) in cases {
        let problems = load(source, &[], &[]).unwrap_err().to_string();
        assert!(problems.contains(cause), "{problems}");
    }
}

#[test]
fn every_problem_is_named_with_its_location() {
    let source = "[dram]\ncapacty = 1\nmax_objects = 0\n[node]\nadmin = '127.0.0.1:7400'\n\
        id = true\n[nodes]\n[gpu]\ncapacity = 1GiB\n[file]\npaths = 'a'";
    let problems =
        load(source, &[("TENSORTIER_DRAM_CAPACITY", "-1")], &[]).unwrap_err().to_string();
    let expected = [
        "line 2: dram.capacty = 1: unknown; did you mean dram.capacity?",
        "line 3: dram.max_objects = 0: the value must be from 1 to",
        "line 6: node.id = true: expected text",
        "line 7: nodes: unknown; did you mean node?",
        "line 9: gpu.capacity: ",
        "TENSORTIER_DRAM_CAPACITY: dram.capacity: \"-1\" is not a size: it is negative; give",
        "line 10: file.capacity: missing",
        "line 5: node.admin = \"127.0.0.1:7400\": port 7400 clashes",
    ];
    assert_eq!(problems.lines().count(), expected.len(), "{problems}");
    for (line, part) in problems.lines().zip(expected) {
        assert!(line.contains(part), "{line}");
    }
    assert!(load("\n[dram", &[], &[]).unwrap_err().to_string().contains("line 2"));
}

#[test]
fn what_may_be_a_secret_is_not_repeated() {
    for source in [
        "security.token = 'hunter2'",
        "security.token = hunter2",
        "cluster.pass = 'hunter2'",
        "[secrets]\ns3 = 'hunter2'",
        "object = { bucket = 'b', endpoints = ['http://me:hunter2@s3'], secret_key = 'hunter2' }",
    ] {
        let errors = remote(source).errors;
        assert!(!errors.is_empty() && !format!("{errors:?}").contains("hunter2"), "{errors:?}");
    }
}

#[test]
fn only_insecure_lets_a_node_without_a_token_listen_beyond_loopback() {
    let source = "node.listen = '0.0.0.0'\nsecurity.ca_file = '/no/such.pem'";
    let counts = |options| {
        let document = Document::toml_or_json(source);
        let found = Config::check(&document, &Variables::default(), &[], options);
        (found.errors.len(), found.warnings.len())
    };
    assert_eq!(counts(LOCAL), (2, 0));
    assert_eq!(counts(CheckOptions { insecure: true, ..LOCAL }), (1, 1));
    assert_eq!(counts(REMOTE), (1, 0), "it must not look for the file");
    let unknown = "node.listen = 'nowhere.invalid'\nsecurity.token_file = 't'";
    assert_eq!(remote(unknown).errors, [], "it must not resolve the name");

    let with = |value| load("node.listen = '0.0.0.0'", &[("TENSORTIER_INSECURE", value)], &[]);
    for value in ["\"false\"", "false\r", "OFF", "''", "disabled"] {
        assert!(with(value).unwrap_err().to_string().contains("--insecure"), "{value:?}");
    }
    assert!(
        with("disabled")
            .unwrap_err()
            .to_string()
            .contains("TENSORTIER_INSECURE: \"disabled\" is neither")
    );
    assert!(with("\"true\"\r").is_ok());
}

#[test]
fn an_empty_file_gets_a_warning() {
    assert!(check("\r\n", &[], &[]).warnings[0].message.contains("empty"));
    assert_eq!(check("# Nothing yet.", &[], &[]).warnings, []);
}

#[test]
fn paths_in_a_variable_may_be_quoted_or_a_json_list() {
    for paths in ["\"/a,/b\"\r", "[\"/a\", \"/b\"]", "['/a', '/b']", "\"/a\",\"/b\""] {
        let config = load("file.capacity = '1G'", &[("TENSORTIER_FILE_PATHS", paths)], &[]);
        assert_eq!(config.unwrap().file.paths, ["/a", "/b"].map(PathBuf::from), "{paths}");
    }
}

#[test]
fn a_variable_that_has_no_effect_gets_a_warning() {
    let warnings = |name, value| {
        let source = "security.token_file = '/own'";
        let variables = [(name, value), ("TENSORTIER_DRAM_CAPACITY", "1G")];
        Vec::from_iter(check(source, &variables, &[]).warnings.iter().map(Problem::to_string))
    };
    for (name, value, said) in [
        ("TENSORTIER_DRAM_CAPACTY", "1G", "did you mean TENSORTIER_DRAM_CAPACITY?"),
        ("\u{feff}TENSORTIER_LISTEN", "a", "did you mean TENSORTIER_LISTEN?"),
        ("tensortier_ca_file", "a", "did you mean TENSORTIER_CA_FILE?"),
        ("TENSORTIER_PORT", "7500", "nothing reads it"),
        ("TENSORTIER_DRAM", "2G", "TENSORTIER_DRAM_CAPACITY is set"),
        ("TENSORTIER_TOKEN_FILE", "/other", "security.token_file is set"),
        ("TENSORTIER_TOKEN", "hunter2", "a token file is set"),
        ("TENSORTIER_CERT_FILE", "/me.pem", "security.tls_cert"),
    ] {
        assert!(matches!(&warnings(name, value)[..], [only] if only.contains(said)), "{name}");
    }
    for (name, value) in [
        ("TENSORTIER_TOKEN_FILE", "/own"),
        ("TENSORTIER_ADDRESS", "a"),
        ("TENSORTIER_SERVICE_HOST", "10.0.0.1"),
        ("TENSORTIER_PORT", "tcp://10.0.0.1:7400"),
        ("TENSORTIER_PORT_7400_TCP_PROTO", "tcp"),
    ] {
        assert_eq!(warnings(name, value), [""; 0]);
    }
}

#[test]
fn a_live_change_lasts_until_its_configured_value_is_edited() {
    let config = load("[quotas]\na = 1\nb = 1\nc = 1\nd = 1", &[], &[]).unwrap();
    let patch = |config: Config, text| config.patch(&Document::toml_or_json(text)).unwrap();
    let config = patch(config, "log.level = 'warn'\n[quotas]\na = 2\nb = 2\nc = 'none'\nd = 2");
    let config = patch(config, "[quotas]\na = 3\nd = 1\n'e.f' = 3");
    let mut edited = load("[quotas]\na = 1\nb = 4\nc = 1\nd = 1", &[], &[]).unwrap();
    edited.restore_changes(&config.changes);
    let quotas =
        [("a", 3), ("b", 4), ("d", 1), ("e.f", 3)].map(|(name, bytes)| (name.into(), bytes));
    assert_eq!((edited.quotas, edited.log_level), (quotas.into(), LevelFilter::WARN));
    let kept = Vec::from_iter(edited.changes.into_keys());
    assert_eq!(kept, ["log.level", "quotas.a", "quotas.c", "quotas.e.f"]);
}

#[test]
fn a_patch_changes_all_that_it_names_or_nothing() {
    let config = load("", &[("TENSORTIER_QUOTAS", "a=1K, b.c=2K,d=3K")], &[]).unwrap();
    let patch = |text: &str| config.patch(&Document::toml_or_json(text));
    let patched = patch(r#"{"log.level": "debug", "quotas": {"a": null, "d": "1M"}}"#).unwrap();
    assert_eq!(patched.log_level, LevelFilter::DEBUG);
    assert_eq!(patched.quotas, [("b.c".into(), 2048), ("d".into(), 1 << 20)].into());
    assert_eq!(patch("quotas.'b.c' = 'none'\ndram.capacity = '1G'").unwrap().quotas.len(), 2);
    let refusal = patch("log.level = 'warn'\ndram.capacity = '2G'").unwrap_err().to_string();
    assert!(refusal.starts_with("dram.capacity = \"2G\": it needs a restart"), "{refusal}");
}

#[test]
fn the_commented_default_holds_every_setting_and_reads_back() {
    let text = Config::commented_default();
    assert_eq!(remote(&text).into_config().unwrap(), Config::default());
    let all = remote(&text.replace("\n# ", "\n")).into_config().unwrap();
    assert!(SETTINGS.iter().all(|setting| (setting.show)(&all).is_some()));
    for config in [all, Config::default()] {
        let json = serde_json::to_string(&config.to_json()).unwrap();
        assert_eq!(remote(&json).into_config().unwrap(), config);
    }
}

#[test]
fn the_number_of_reported_problems_is_limited() {
    let unknown: String = (0..50_000).map(|n| format!("k{n} = 1\n")).collect();
    let deep =
        format!("a = {}1{}", format!("{{{}a = ", "a.".repeat(78)).repeat(78), "}".repeat(78));
    for text in [unknown, deep, "= =\n".repeat(50_000), format!("a = {}", "[".repeat(500_000))] {
        assert!((1..=1001).contains(&remote(&text).errors.len()));
    }
}

#[test]
fn the_reference_is_current() {
    const HEAD: &str = "| Setting | Default | Meaning |\n|---|---|---|\n";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/configuration.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (before, rest) = page.split_once(HEAD).unwrap();
    let after = &rest[rest.find("\n\n").map_or(rest.len(), |end| end + 1)..];
    let rows: String = SETTINGS.iter().map(|setting| setting.row()).collect();
    let current = [before, HEAD, &rows, after].concat();
    if page != current {
        std::fs::write(path, current).unwrap();
        panic!("docs/configuration.md was out of date, and has been rewritten; commit it");
    }
}
