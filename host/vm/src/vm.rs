//! A running QEMU.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::{AsRawFd, OwnedFd},
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::Duration,
};

use anchorite_text::Span;
use anyhow::{Context, Result, anyhow};
use rustix::io::{FdFlags, fcntl_setfd};
use tokio::{
    process::{Child, Command},
    sync::watch,
    time::{self, Instant},
};

use crate::{Plan, console::Console};

const SECTOR_BYTES: u64 = 512;

/// QEMU ends when this is dropped, and when the thread that started it ends in any way.
pub struct Vm {
    qemu: Child,
    model_disk: File,
    console: Arc<Mutex<Console>>,
    /// Closed once the console has been read to its end.
    console_open: watch::Receiver<()>,
    started: Instant,
    boot_timeout: Span,
}

impl Vm {
    /// The model disk holds the archive, and the channel is the guest's end of a socket pair.
    pub fn start(plan: &Plan, model_disk: File, channel: OwnedFd) -> Result<Self> {
        model_disk.set_len(model_disk.metadata()?.len().next_multiple_of(SECTOR_BYTES))?;
        let log = plan.settings.console.as_ref().map(|path| {
            let log = File::options().create(true).append(true).open(path);
            log.with_context(|| format!("cannot write {}", path.display()))
        });
        let log = log.transpose()?;
        let inherited = model_disk.try_clone()?;
        fcntl_setfd(&inherited, FdFlags::empty())?;
        let (output, writer) = io::pipe()?;

        let acpi = plan.acpi_files().into_iter().map(inheritable).collect::<Result<Vec<_>>>()?;
        let acpi_descriptors: Vec<_> = acpi.iter().map(AsRawFd::as_raw_fd).collect();
        let words = plan.command(inherited.as_raw_fd(), &acpi_descriptors)?;
        let mut command = Command::new(&words[0]);
        // In a group of its own, Ctrl-C reaches the launcher alone, which then stops it in order.
        command.args(&words[1..]).process_group(0).kill_on_drop(true);
        command.stdin(channel).stdout(writer.try_clone()?).stderr(writer);
        anchorite_sys::end_with_parent(command.as_std_mut());
        let qemu = command.spawn().with_context(|| format!("cannot start {}", words[0]))?;

        let (console, (reading, console_open)) = (Arc::default(), watch::channel(()));
        let heard = Arc::clone(&console);
        thread::spawn(move || {
            listen(output, &heard, log);
            drop(reading);
        });
        Ok(Self {
            qemu,
            model_disk,
            console,
            console_open,
            started: Instant::now(),
            boot_timeout: plan.settings.boot_timeout,
        })
    }

    /// The guest reads the disk once, so its space can go back to the host.
    pub fn release_model_disk(&self) {
        let _ = self.model_disk.set_len(0);
    }

    /// Waits for QEMU to end, and gives the cause. Safe to cancel.
    pub async fn ended(&mut self) -> anyhow::Error {
        let status = self.qemu.wait().await;
        let _ = time::timeout(Duration::from_secs(5), self.console_open.changed()).await;
        match (status, last_word(&self.console)) {
            (Ok(status), said) if status.success() => anyhow!("the VM ended: {said}"),
            (Ok(status), said) => anyhow!("QEMU ended ({status}); the last line was: {said}"),
            (Err(error), _) => error.into(),
        }
    }

    /// Returns, with the cause, when the time for booting is over.
    pub fn overdue(&self) -> impl Future<Output = anyhow::Error> + use<> {
        let (console, timeout) = (self.console.clone(), self.boot_timeout);
        let deadline = self.started + timeout.0;
        async move {
            time::sleep_until(deadline).await;
            let said = last_word(&console);
            anyhow!(
                "the VM was not ready within {timeout} (`vm.boot_timeout`); the last line was: {said}"
            )
        }
    }
}

fn inheritable(contents: Vec<u8>) -> Result<File> {
    let mut file = File::from(anchorite_sys::create_memfd("acpi")?);
    file.write_all(&contents)?;
    fcntl_setfd(&file, FdFlags::empty())?;
    Ok(file)
}

fn last_word(console: &Mutex<Console>) -> String {
    let console = console.lock().unwrap_or_else(PoisonError::into_inner);
    console.last_word().unwrap_or("(none: the firmware has not started the kernel)").into()
}

fn listen(mut output: impl Read, console: &Mutex<Console>, mut log: Option<File>) {
    let mut buffer = [0; 4096];
    while let Ok(read @ 1..) = output.read(&mut buffer) {
        console.lock().unwrap_or_else(PoisonError::into_inner).hear(&buffer[..read]);
        // A full disk must not stall the VM.
        let _ = log.as_mut().map(|log| log.write_all(&buffer[..read]));
    }
}
