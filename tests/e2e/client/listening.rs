//! Who can reach the proxy.

use std::{fs, os::unix::fs::PermissionsExt};

use rustix::process::Signal;

use super::{chat, http, outcome, proxy_log, sample, scrape};
use crate::support::{CHAT, Rig, anchorite, processes, prompt, proxy::RunningProxy, text, until};

#[tokio::test]
async fn a_page_under_a_rebound_name_is_refused_and_a_sidecars_name_still_works() {
    let rig = Rig::new("");
    // By the proxy's address from a page, by a name, by that name from a page, and by another.
    let senders = [("127.0.0.1", true), ("llm", false), ("llm", true), ("rebound.example", false)];
    for (flag, allowed) in
        [("", [true, true, false, true]), (" --allow-host llm", [true, true, true, false])]
    {
        let proxy = RunningProxy::start(&rig, &format!("{}{flag}", rig.target(0))).await;
        for ((host, is_page), is_allowed) in senders.into_iter().zip(allowed) {
            let mut request = proxy.post(CHAT, &prompt("hi", 1)).header("host", host);
            if is_page {
                request = request.header("origin", format!("http://{host}"));
            }
            let expected = if is_allowed { "ok" } else { "host_not_allowed" };
            assert_eq!(outcome(request).await, expected, "{flag} {host} {is_page}");
        }
        let metrics = http().get(format!("http://{}/metrics", proxy.address));
        assert_eq!(outcome(metrics.header("host", "rebound.example")).await, "host_not_allowed");
        assert_eq!(
            proxy_log(&rig).matches("[host_unlisted]").count(),
            usize::from(flag.is_empty())
        );
    }
}

#[tokio::test]
async fn a_short_key_works_with_a_warning() {
    let rig = Rig::new("");
    let arguments = format!("{} --listen 127.0.0.1:0", rig.target(0));
    for (key, warns) in [("123456789012345", true), ("1234567890123456", false)] {
        let proxy =
            RunningProxy::start_with(&rig, &arguments, &[("ANCHORITE_PROXY_KEY", key)]).await;
        assert_eq!(chat(&proxy).await, "ok");
        assert!(
            proxy_log(&rig).contains("[key_too_short]") == warns && !proxy_log(&rig).contains(key)
        );
    }
}

#[tokio::test]
async fn the_proxy_serves_on_a_unix_socket_and_replaces_only_a_dead_one() {
    let rig = Rig::new("");
    let (path, arguments) = (rig.path("p.sock"), format!("{} --listen unix:p.sock", rig.target(0)));
    let run = |arguments: &str| anchorite(rig.folder.path(), &format!("proxy {arguments}"));
    drop(RunningProxy::start_with(&rig, &arguments, &[]).await);
    assert!(path.exists() && !run("--probe --listen unix:p.sock").status.success());

    let proxy = RunningProxy::start_with(&rig, &arguments, &[]).await;
    assert!(text(&run(&arguments).stderr).contains("in use"));
    assert!(run("--probe --listen unix:p.sock").status.success());
    assert_eq!(proxy.ready["socket"], "p.sock");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o660);
    let application =
        reqwest::Client::builder().no_proxy().unix_socket(path.clone()).build().unwrap();
    for (key, expected) in [(&*proxy.api_key, "ok"), ("other", "invalid_api_key")] {
        let request = application.post(format!("http://localhost{CHAT}")).bearer_auth(key);
        assert_eq!(outcome(request.body(prompt("hi", 1).to_string())).await, expected);
    }
    processes::send(proxy.pid(), Signal::TERM);
    until("the socket is removed", || !path.exists()).await;

    fs::write(&path, "notes").unwrap();
    assert!(!run(&arguments).status.success() && fs::read(&path).unwrap() == b"notes");
}

#[tokio::test]
async fn the_monitor_gives_metrics_and_forwards_nothing() {
    let rig = Rig::new("");
    let proxy =
        RunningProxy::start(&rig, &format!("{} --monitor 127.0.0.1:0", rig.target(0))).await;
    let monitor = proxy.ready["monitor"].as_str().unwrap();
    assert_eq!(chat(&proxy).await, "ok");
    let request = http().post(format!("http://{monitor}{CHAT}")).bearer_auth(&proxy.api_key);
    assert_eq!(outcome(request).await, "unknown_url");
    assert_eq!(sample(&scrape(monitor).await, r#"requests_total{outcome="ok"}"#), 1);
}
