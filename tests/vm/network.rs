//! Stands between a guest's card and QEMU's own network. It records each frame, and answers DHCP as
//! Google is described to: with an address alone in its network, by unicast. Garbage comes first.

use std::{
    io::{self, Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use crate::support::Rig;

// Where things lie in an Ethernet frame.
const PROTOCOL: usize = 23;
const SOURCE_PORT: usize = 34;
const DHCP: usize = 42;
const OFFERED: usize = DHCP + 16;
const OPTIONS: usize = DHCP + 240;

#[derive(Clone, Default)]
pub struct Network {
    recorded: Arc<Mutex<Vec<u8>>>,
    damages: Arc<AtomicBool>,
}

impl Network {
    /// Listens on the sockets `card` and `far`, for one boot after another.
    pub fn between(rig: &Rig) -> Self {
        let [card, far] = ["card", "far"].map(|name| UnixListener::bind(rig.path(name)).unwrap());
        let network = Self::default();
        let own = network.clone();
        thread::spawn(move || {
            for (card, far) in card.incoming().flatten().zip(far.incoming().flatten()) {
                thread::scope(|scope| {
                    scope.spawn(|| own.carry(&card, &far));
                    scope.spawn(|| own.carry(&far, &card));
                });
            }
        });
        network
    }

    pub fn recorded(&self) -> Vec<u8> {
        self.recorded.lock().unwrap().clone()
    }

    /// Changes the guest's next data to its launcher, in a way that TCP's checksum misses.
    pub fn damage_the_channel(&self) {
        self.damages.store(true, Relaxed);
    }

    fn carry(&self, mut from: &UnixStream, mut to: &UnixStream) -> io::Result<()> {
        let mut send =
            |frame: &[u8]| to.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat());
        let mut garbled = 0;
        loop {
            let mut length = [0; 4];
            from.read_exact(&mut length)?;
            let mut frame = vec![0; u32::from_be_bytes(length) as usize];
            from.read_exact(&mut frame)?;
            self.recorded.lock().unwrap().extend(&frame);
            let is_from = |protocol, port: u16| {
                frame.len() > 80
                    && frame[PROTOCOL] == protocol
                    && frame[SOURCE_PORT..][..2] == port.to_be_bytes()
            };
            if is_from(6, 8442) && self.damages.swap(false, Relaxed) {
                let end = frame.len() - 4;
                frame[end..].rotate_left(2);
            } else if is_from(17, 67) {
                frame = as_google(frame);
                garbled += 1;
                for garbage in garbage(&frame).iter().filter(|_| garbled <= 2) {
                    send(garbage)?;
                    thread::sleep(Duration::from_millis(1));
                }
            }
            send(&frame)?;
        }
    }
}

/// QEMU's first option is the message's kind.
fn as_google(mut frame: Vec<u8>) -> Vec<u8> {
    frame.copy_within(DHCP + 28..DHCP + 34, 0);
    frame.copy_within(OFFERED..OFFERED + 4, 30);
    frame.truncate(OPTIONS + 3);
    frame.extend([1, 4, 255, 255, 255, 255, 3, 4, 10, 0, 2, 2, 54, 4, 10, 0, 2, 2]);
    frame.extend([26, 2, 5, 180, 51, 4, 0, 0, 14, 16, 255]);
    frame
}

/// Each of these would leave the guest unreachable if it were taken.
fn garbage(good: &[u8]) -> Vec<Vec<u8>> {
    let changed = |changes: &[(usize, &[u8])]| {
        let mut frame = good.to_vec();
        changes.iter().for_each(|(at, bytes)| frame[*at..][..bytes.len()].copy_from_slice(bytes));
        frame
    };
    let (mut rng, elsewhere) = (fastrand::Rng::with_seed(6), (OFFERED, &[10, 9, 9, 9][..]));
    let mut all =
        Vec::from_iter((14..good.len()).step_by(3).map(|end| changed(&[elsewhere])[..end].into()));
    all.extend([0, 127, 224, 255].map(|first| changed(&[(OFFERED, &[first])])));
    // The exchange, the card, the netmask, the router and the MTU.
    let wrong = [DHCP + 4, DHCP + 28, OPTIONS + 5, OPTIONS + 11, OPTIONS + 23];
    all.extend(wrong.map(|at| {
        changed(&[
            elsewhere,
            (at, &[0, 0][..]),
            (DHCP + 7, &[good[DHCP + 7] ^ u8::from(at == DHCP + 4)]),
        ])
    }));
    for length in (0..1200).step_by(12) {
        let noise = std::iter::repeat_with(|| rng.u8(..)).take(length);
        all.push(changed(&[elsewhere])[..OPTIONS].iter().copied().chain(noise).collect());
    }
    all
}
