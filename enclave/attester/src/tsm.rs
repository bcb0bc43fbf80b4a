//! The kernel's configfs-tsm interface, which gives SNP reports and TDX quotes.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anchorite_evidence::{Blob, CpuEvidence, snp::Signer, tdx::EventLog};
use anchorite_protocol::{Hex, Platform, random};

use crate::Error;

const REPORTS: &str = "/sys/kernel/config/tsm/report";
const EVENT_LOG: &str = "/sys/firmware/acpi/tables/data/CCEL";
const MAX_BLOB_BYTES: usize = 32 << 10;
/// The firmware reserves far more room for its log than it fills.
const MAX_EVENT_LOG_AREA_BYTES: usize = 1 << 20;
/// The pauses before asking again for a quote.
const PAUSES_MS: [u64; 4] = [10, 50, 250, 1000];
const ENOTTY: i32 = 25;
/// Our kernel's word for a quote that failed. Others give an empty one.
const ENODATA: i32 = 61;

const VCEK_GUID: u128 = 0x63da758d_e664_4564_adc5_f4b93be8accd;
const VLEK_GUID: u128 = 0xa8074bc2_a25a_483e_aae6_39c045a0b8a1;

/// The file operations that configfs-tsm is made of. Tests put a stand-in for the kernel here.
pub trait Kernel: Send + Sync {
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    fn remove_dir(&self, path: &Path) -> io::Result<()>;
    /// Opens, writes and closes. The kernel acts on the close.
    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    /// Reads to the end, or to `limit` bytes.
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>>;
}

/// The running kernel.
pub struct Linux;

impl Kernel for Linux {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        io::Write::write_all(&mut fs::OpenOptions::new().write(true).open(path)?, bytes)
    }

    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        fs::File::open(path)?.take(limit as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

pub(crate) struct Tsm {
    kernel: Box<dyn Kernel>,
    pub platform: Platform,
    event_log: Option<Blob>,
}

impl Tsm {
    pub fn open(kernel: Box<dyn Kernel>) -> Result<Self, Error> {
        let provider = Request::new(&*kernel).map_err(Error::NoDevice)?.text("provider")?;
        let platform = match provider.as_str() {
            "sev_guest" => Platform::Snp,
            "tdx_guest" => Platform::Tdx,
            _ => return Err(Error::Provider(provider)),
        };
        let event_log = match platform {
            Platform::Tdx => event_log(&*kernel)?,
            _ => None,
        };
        Ok(Self { kernel, platform, event_log })
    }

    /// The evidence, and on SNP the host's certificate table.
    pub fn report(&self, report_data: &[u8; 64]) -> Result<(CpuEvidence, Vec<u8>), Error> {
        let mut pauses = PAUSES_MS.into_iter();
        loop {
            match (self.ask(report_data), pauses.next()) {
                (Err(Error::NoQuote), Some(pause)) => thread::sleep(Duration::from_millis(pause)),
                (outcome, _) => return outcome,
            }
        }
    }

    /// The kernel keeps a directory's first answer, even an empty one, so each try has its own.
    fn ask(&self, report_data: &[u8; 64]) -> Result<(CpuEvidence, Vec<u8>), Error> {
        let request = Request::new(&*self.kernel).map_err(failed("mkdir"))?;
        let before = request.generation()?;
        let mut writes = 1;
        if self.platform == Platform::Snp {
            // Under an SVSM the guest may not ask for VMPL 0, which is the default.
            let floor = request.text("privlevel_floor")?;
            if floor != "0" {
                request.write("privlevel", floor.as_bytes())?;
                writes += 1;
            }
        }
        request.write("inblob", report_data)?;
        let blob = match (self.platform, request.read("outblob")) {
            (Platform::Tdx, Ok(quote)) if quote.is_empty() => return Err(Error::NoQuote),
            (_, Err(Error::Device { cause, .. })) => return Err(self.explain(cause)),
            (_, blob) => Blob(blob?),
        };
        let answer = match self.platform {
            Platform::Snp => (CpuEvidence::Snp { report: blob }, request.read("auxblob")?),
            _ => (CpuEvidence::Tdx { quote: blob, event_log: self.event_log.clone() }, Vec::new()),
        };
        if request.generation()? != before.wrapping_add(writes) {
            return Err(Error::Interference);
        }
        Ok(answer)
    }

    fn explain(&self, cause: io::Error) -> Error {
        match (self.platform, cause.raw_os_error(), cause.kind()) {
            (Platform::Snp, Some(ENOTTY), _) => Error::KeyWiped,
            // It is busy while the service still has a request that timed out.
            (Platform::Tdx, Some(ENODATA), _) | (Platform::Tdx, _, io::ErrorKind::ResourceBusy) => {
                Error::NoQuote
            }
            (Platform::Tdx, _, io::ErrorKind::TimedOut) => Error::NoQuote,
            _ => failed("outblob")(cause),
        }
    }
}

/// Firmware need not publish a log, and a policy trusts the registers rather than the log.
fn event_log(kernel: &dyn Kernel) -> Result<Option<Blob>, Error> {
    match kernel.read(Path::new(EVENT_LOG), MAX_EVENT_LOG_AREA_BYTES) {
        Ok(area) => Ok(Some(EventLog::replay(&area)?.records.into())),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(failed("CCEL")(cause)),
    }
}

fn failed(step: &'static str) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Device { step, cause }
}

/// A directory of its own for each report, so that two requests cannot mix.
struct Request<'a> {
    kernel: &'a dyn Kernel,
    path: PathBuf,
}

impl<'a> Request<'a> {
    fn new(kernel: &'a dyn Kernel) -> io::Result<Self> {
        let path = Path::new(REPORTS).join(format!("anchorite-{}", Hex(random::<8>())));
        kernel.create_dir(&path)?;
        Ok(Self { kernel, path })
    }

    fn write(&self, name: &'static str, bytes: &[u8]) -> Result<(), Error> {
        self.kernel.write(&self.path.join(name), bytes).map_err(failed(name))
    }

    fn read(&self, name: &'static str) -> Result<Vec<u8>, Error> {
        let bytes = self.kernel.read(&self.path.join(name), MAX_BLOB_BYTES + 1);
        match bytes.map_err(failed(name))? {
            bytes if bytes.len() <= MAX_BLOB_BYTES => Ok(bytes),
            _ => Err(failed(name)(io::ErrorKind::FileTooLarge.into())),
        }
    }

    fn text(&self, name: &'static str) -> Result<String, Error> {
        Ok(String::from_utf8_lossy(&self.read(name)?).trim().to_owned())
    }

    /// Counts the writes to this directory.
    fn generation(&self) -> Result<u64, Error> {
        self.text("generation")?.parse().map_err(io::Error::other).map_err(failed("generation"))
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        // A directory that stays behind costs a little kernel memory, and spoils no report.
        let _ = self.kernel.remove_dir(&self.path);
    }
}

/// Finds the VCEK or VLEK in the host's certificate table, which is often empty.
pub fn certificate_in_table(table: &[u8], signer: Signer) -> Option<&[u8]> {
    let wanted = if signer == Signer::Vcek { VCEK_GUID } else { VLEK_GUID };
    let mut entries = table.as_chunks::<24>().0.iter().take_while(|entry| **entry != [0; 24]);
    let entry = entries.find(|entry| entry.starts_with(&wanted.to_be_bytes()))?;
    let number = |at: usize| Some(u32::from_le_bytes(*entry[at..].first_chunk()?) as usize);
    table.get(number(16)?..)?.get(..number(20)?).filter(|certificate| !certificate.is_empty())
}
