//! The binary's exit statuses and streams, with no broker.

use std::process::Command;

/// The exit status, standard output and standard error.
fn damper(arguments: &[&str], variables: &[(&str, &str)]) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_damper"));
    let output = command.args(arguments).env_clear().envs(variables.iter().copied()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "admin = 'localhost:1'\nlisten = 'localhost:2'\nservice = 'file'").unwrap();
    let path = file.path().to_str().unwrap();
    let variables = [("DAMPER_CONFIG", path), ("DAMPER_ADMIN", "localhost:3"), ("DAMPER_LISTEN", "localhost:4")];
    let arguments = ["--upstream", "amqp://a", "--upstream", "amqp://b", "check", "--admin", "localhost:5"];
    let (status, output, errors) = damper(&arguments, &variables);
    assert_eq!((status, errors.as_str()), (0, ""));
    let expected = "listen = \"localhost:4\"\nupstream = [\"amqp://a:5672\", \"amqp://b:5672\"]\n\
                    admin = \"localhost:5\"\nservice = \"file\"\n";
    assert!(output.starts_with(expected), "{output}");
}

#[test]
fn bad_usage_and_bad_settings_exit_with_2_and_name_the_place() {
    let absent_pair = [("DAMPER_LISTEN_TLS_CERT_FILE", "absent.pem"), ("DAMPER_LISTEN_TLS_KEY_FILE", "absent.key")];
    for ((status, output, errors), place) in [
        (damper(&["--lisen", "a:1"], &[]), "--listen"),
        (damper(&["--listen", "5673"], &[]), "--listen: "),
        (damper(&["check", "--config", "absent.toml"], &[]), "absent.toml: "),
        (damper(&["check"], &[("DAMPER_RETRY_BACKOFF", "5")]), "DAMPER_RETRY_BACKOFF: "),
        (damper(&["check"], &[("DAMPER_QUEUE", "orders")]), "DAMPER_QUEUE: "),
        (damper(&["check"], &absent_pair), "absent.pem: "),
    ] {
        assert_eq!((status, output.as_str()), (2, ""), "{errors}");
        assert!(errors.contains(place), "{errors}");
    }
}

#[test]
fn a_url_on_the_command_line_is_never_echoed() {
    let url = "amqp://user:hunter2@rabbit";
    for arguments in [&[url][..], &["--upstream", url, "check"], &["completions", url], &["completions", "bash", url]] {
        let (_, output, errors) = damper(arguments, &[]);
        assert!(!errors.is_empty() && !format!("{output}{errors}").contains("hunter2"), "{output}{errors}");
    }
}

#[test]
fn a_trace_filter_turns_tracing_on() {
    let (_, output, errors) = damper(&["--trace-kind", "nack,reject", "--trace-kind", "ack", "check"], &[]);
    assert!(output.contains("enabled = true") && output.contains(r#"["nack", "reject", "ack"]"#), "{output}{errors}");
}

#[test]
fn help_version_and_completions_work_despite_bad_settings() {
    for (arguments, expected) in [
        (&["--help"][..], "Examples:"),
        (&["--version"], env!("CARGO_PKG_VERSION")),
        (&["completions", "bash"], "--upstream"),
    ] {
        let (status, output, _) = damper(arguments, &[("DAMPER_CONFIG", "absent.toml")]);
        assert!(status == 0 && output.contains(expected), "{arguments:?}: {output}");
    }
}
