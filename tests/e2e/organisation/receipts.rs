use super::{gateway::Gateway, *};

#[tokio::test(flavor = "multi_thread")]
async fn receipts_name_their_user_and_a_folder_shows_a_cut_stream_a_gap_and_a_changed_name() {
    let organisation = Organisation::new("", &["ann", "bob"]);
    let gateway = Gateway::start(&organisation, "--receipts kept --keep-texts", &[]).await;
    let [ann, bob] = ["ann", "bob"].map(|user| organisation.token(user, user));
    let mut ids = Vec::new();
    for token in [&ann, &bob] {
        ids.push(gateway.call(token, &note()).await.1["id"].as_str().unwrap().to_owned());
    }
    assert_eq!(gateway.call(&ann, &json!({})).await.0, 400, "a refusal takes no number");
    let (mut cut, mut seen) = (gateway.post(&bob, &endless()).send().await.unwrap(), String::new());
    while !seen.contains("\n\n") {
        seen += &text(&cut.chunk().await.unwrap().unwrap());
    }
    drop(cut);
    let first = seen.lines().next().unwrap().strip_prefix("data: ").unwrap();
    let cut_id = serde_json::from_str::<Value>(first).unwrap()["id"].as_str().unwrap().to_owned();
    let file = |id: &str, kind| organisation.rig.path(&format!("kept/{id}.{kind}"));
    until("the cut stream's text is kept", || file(&cut_id, "partial").exists()).await;
    assert!(fs::read_to_string(file(&cut_id, "partial")).unwrap().starts_with(first));
    let streamed = gateway.post(&ann, &with(note(), json!({"stream": true}))).send().await.unwrap();
    assert!(streamed.text().await.unwrap().contains("[DONE]"));

    let check = || {
        let output = organisation.run("receipt check kept --policy policy.toml --json");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(report["accepted"], output.status.success());
        report
    };
    let report = check();
    assert_eq!(
        json!([
            report["accepted"],
            report["receipts"],
            report["texts_checked"],
            report["cut_short"]
        ]),
        json!([true, 3, 3, [cut_id]])
    );
    assert_eq!([&report["users"]["ann"]["requests"], &report["users"]["bob"]["requests"]], [2, 1]);
    let one = organisation.ok(&format!("receipt check kept/{}.json --policy policy.toml", ids[1]));
    assert!(one.contains("user: bob") && one.contains("number 2 of"), "{one}");

    let [of_ann, of_bob] = [0, 1].map(|n| {
        serde_json::from_slice::<Value>(&fs::read(file(&ids[n], "json")).unwrap()).unwrap()
    });
    for (place, value, cause) in [
        ("/start/statement/user", json!("ann"), "signature"),
        ("/start/statement/number", json!(9), "signature"),
        ("/start", of_ann["start"].clone(), "another reply"),
    ] {
        let mut changed = of_bob.clone();
        *changed.pointer_mut(place).unwrap() = value;
        fs::write(file(&ids[1], "json"), changed.to_string()).unwrap();
        assert!(check()["reasons"][0].as_str().unwrap().contains(cause), "{place}");
    }
    fs::remove_file(file(&ids[1], "json")).unwrap();
    fs::remove_file(file(&cut_id, "start")).unwrap();
    let report = check();
    assert_eq!(
        json!([report["accepted"], report["gaps"][0]["first"], report["gaps"][0]["last"]]),
        json!([false, 2, 3])
    );
}
