//! Looks at the processes that a test started.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

pub struct Process {
    pub pid: u32,
    pub command: String,
}

/// The fields of `/proc/PID/stat` from the state on.
fn stat(pid: u32) -> Option<Vec<String>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(") ")?.1.split(' ').map(String::from).collect())
}

pub fn is_alive(pid: u32) -> bool {
    stat(pid).is_some_and(|fields| fields[0] != "Z")
}

/// A process and all its descendants.
pub fn family(ancestor: u32) -> Vec<Process> {
    let pids = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let parents: Vec<(u32, u32)> =
        pids.filter_map(|pid| Some((pid, stat(pid)?[1].parse().ok()?))).collect();
    let (mut members, mut next) = (vec![ancestor], 0);
    while let Some(&member) = members.get(next) {
        members.extend(parents.iter().filter(|(_, parent)| *parent == member).map(|(pid, _)| pid));
        next += 1;
    }
    let command = |pid| {
        Some(
            fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .ok()?
                .replace('\0', " ")
                .trim()
                .into(),
        )
    };
    members.into_iter().filter_map(|pid| Some(Process { pid, command: command(pid)? })).collect()
}

pub fn send(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}
