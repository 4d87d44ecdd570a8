//! Reaching PEs through MPI.
//!
//! Only non-blocking sends and receives are used, which every MPI has on every network. MPI's own
//! waits spin, and its one-sided calls may need the target to call MPI. Here a thread that waits
//! polls and sleeps in turn, and one more thread does so for ever, to serve puts and gets while the
//! program computes.
//!
//! Messages from one PE are handled in the order that it sent them. MPI only ever sees copies, so
//! it never touches managed memory.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use mpi_sys as mpi;
use parking_lot::Mutex;
use uvm::{Result, fail};

use crate::round::{Note, PIECE, Round, Seat};
use crate::startup::MpiLaunch;
use crate::table::SLOTS;
use crate::{Source, Target};

/// A waiting thread sleeps for this part of the time since it last saw a message, up to a limit.
const NAP_DIVISOR: u32 = 8;
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// For this long after a message it does not sleep, since even the shortest sleep is longer.
const EAGER: Duration = Duration::from_micros(30);
/// How many pieces of a put or a get are under way at once.
const IN_FLIGHT: usize = 16;

/// Store the body at `address`.
const PUT: usize = 0;
/// Send the `len` bytes at `address` back, as mail for `key`.
const GET: usize = 1;
/// Keep the body for the thread that waits for `key`: a team's slot, or the ticket of a get.
const MAIL: usize = 2;

/// What ends each message, after its body.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Label {
    kind: usize,
    key: usize,
    address: usize,
    len: usize,
}

#[derive(Debug)]
pub(crate) struct Network {
    post: Arc<Mutex<Post>>,
    quieting: Mutex<()>,
}

#[derive(Debug)]
struct Post {
    /// None once it has stopped.
    communicator: Option<mpi::MPI_Comm>,
    /// Whether MPI was initialised here, and not by the program.
    owns_mpi: bool,
    sending: VecDeque<Transfer>,
    receiving: VecDeque<Transfer>,
    /// How many sends have left `sending`.
    sent: usize,
    mail: HashMap<(usize, usize), VecDeque<Vec<u8>>>,
    next_ticket: usize,
    /// The PEs that were put to since the last quiet began.
    written: BTreeSet<usize>,
}

// SAFETY: MPI's handles may be used on any thread, one at a time, at the level that `start` needs.
unsafe impl Send for Post {}

/// A message that MPI is moving. It owns the bytes until the request completes.
#[derive(Debug)]
struct Transfer {
    request: mpi::MPI_Request,
    pe: usize,
    bytes: Vec<u8>,
}

/// Returns what an MPI call writes through its last argument. MPI's errors are fatal.
macro_rules! ask {
    ($function:ident($($argument:expr),*)) => {{
        let mut answer = MaybeUninit::zeroed();
        mpi::$function($($argument,)* answer.as_mut_ptr());
        answer.assume_init()
    }};
}

impl Network {
    /// Joins the ranks that `mpirun` started, if it did. Returns this one's rank and their number.
    pub(crate) fn start(launch: Option<MpiLaunch>) -> Result<Option<(Self, usize, usize)>> {
        // SAFETY: these may be called at any time.
        let (owns_mpi, finalized) =
            unsafe { (ask!(MPI_Initialized()) == 0, ask!(MPI_Finalized()) != 0) };
        if finalized {
            fail!(InvalidOperation, "MPI has been finalized already");
        }
        if owns_mpi && launch.is_none() {
            return Ok(None);
        }
        // SAFETY: MPI is initialised once, and may be without the program's arguments.
        let enough_threads = unsafe {
            let (none, multiple) = (std::ptr::null_mut(), mpi::RSMPI_THREAD_MULTIPLE);
            match owns_mpi {
                true => {
                    ask!(MPI_Init_thread(none, none.cast(), multiple))
                        >= mpi::RSMPI_THREAD_SERIALIZED
                }
                false => ask!(MPI_Query_thread()) >= multiple,
            }
        };
        if !enough_threads {
            if owns_mpi {
                // SAFETY: MPI was initialised just now, and nothing uses it.
                unsafe { mpi::MPI_Finalize() };
            }
            fail!(Unavailable, "teams need MPI to be initialised with MPI_THREAD_MULTIPLE");
        }
        // SAFETY: MPI is initialised.
        let (communicator, pe, pes) = unsafe {
            let communicator = ask!(MPI_Comm_dup(mpi::RSMPI_COMM_WORLD));
            mpi::MPI_Comm_set_errhandler(communicator, mpi::RSMPI_ERRORS_ARE_FATAL);
            (communicator, ask!(MPI_Comm_rank(communicator)), ask!(MPI_Comm_size(communicator)))
        };
        let post = Arc::new(Mutex::new(Post {
            communicator: Some(communicator),
            owns_mpi,
            sending: VecDeque::new(),
            receiving: VecDeque::new(),
            sent: 0,
            mail: HashMap::new(),
            next_ticket: SLOTS,
            written: BTreeSet::new(),
        }));
        let [network, server] =
            [Arc::clone(&post), post].map(|post| Self { post, quieting: Mutex::new(()) });
        uvm::spawn("uvm-mpi", move || server.wait_until(|post| post.communicator.is_none()))?;
        Ok(Some((network, pe as usize, pes as usize)))
    }

    /// Runs `round` up a binomial tree and down again.
    pub(crate) fn round(&self, round: Round<'_>) -> Note {
        let Round { seats, rank, .. } = round;
        let children = (0..rank.trailing_zeros())
            .map_while(|level| seats.get(rank + (1 << level)))
            .collect::<Vec<_>>();
        let send = |to: &Seat, note: &Note, data: &[u8]| {
            let label = Label { kind: MAIL, key: to.slot, ..Label::default() };
            let message = message(&[data.into(), bytemuck::bytes_of(note).into()], label);
            self.post.lock().send(to.pe, message)
        };
        let receive = |from: &Seat| {
            let mut data = self.receive(from.pe, seats[rank].slot);
            (pop::<Note>(&mut data), data)
        };

        let (mut note, mut data) = (*round.note, vec![0; round.input.len()]);
        Target::from(&mut data).fill(round.input);
        for (theirs, input) in children.iter().map(|child| receive(child)) {
            match note.merge(&theirs) {
                true if data.is_empty() => data = input,
                true if !input.is_empty() => (round.fold)(&mut data, &input),
                _ => {}
            }
        }
        if rank > 0 {
            let parent = &seats[rank & (rank - 1)];
            send(parent, &note, &data);
            (note, data) = receive(parent);
        }
        if let Some(count) = children.iter().rev().map(|child| send(child, &note, &data)).max() {
            self.wait_until(|post| post.sent >= count);
        }
        if note.outcome().is_ok() {
            round.output.fill((&data).into());
        }
        note
    }

    /// Starts copying `source` to `address` on `pe`.
    ///
    /// # Safety
    ///
    /// That many bytes at `address` lie in the symmetric heap.
    pub(crate) unsafe fn put(&self, pe: usize, address: usize, source: Source<'_, u8>) {
        for offset in (0..source.len()).step_by(PIECE) {
            let label = Label { kind: PUT, address: address + offset, ..Label::default() };
            let message = message(&[source.part(offset, PIECE)], label);
            self.wait_until(|post| post.sending.len() < IN_FLIGHT);
            let mut post = self.post.lock();
            post.send(pe, message);
            post.written.insert(pe);
        }
    }

    /// Fills `target` from `address` on `pe`.
    ///
    /// # Safety
    ///
    /// As [`put`](Self::put).
    pub(crate) unsafe fn get(&self, pe: usize, address: usize, target: Target<'_, u8>) {
        let pieces = (0..target.len()).step_by(PIECE).map(|at| (at, target.part(at, PIECE)));
        for batch in pieces.collect::<Vec<_>>().chunks(IN_FLIGHT) {
            let ask = |&(at, piece): &(usize, Target<'_, u8>)| {
                self.post.lock().request(pe, address + at, piece.len())
            };
            let tickets: Vec<usize> = batch.iter().map(ask).collect();
            for ((_, piece), ticket) in batch.iter().zip(tickets) {
                piece.fill((&self.receive(pe, ticket)).into());
            }
        }
    }

    /// Waits until every put so far has been stored. An empty get does that for one PE.
    pub(crate) fn quiet(&self) {
        // Another thread's quiet may have taken over our puts, so it must end first.
        let _turn = self.quieting.lock();
        let written = std::mem::take(&mut self.post.lock().written);
        let tickets: Vec<_> =
            written.into_iter().map(|pe| (pe, self.post.lock().request(pe, 0, 0))).collect();
        for (pe, ticket) in tickets {
            self.receive(pe, ticket);
        }
    }

    /// Lets go of MPI, after the last round.
    pub(crate) fn stop(&self) {
        self.wait_until(|post| post.sending.is_empty() && post.receiving.is_empty());
        let mut post = self.post.lock();
        if let Some(mut communicator) = post.communicator.take() {
            // SAFETY: nothing calls MPI without the communicator.
            unsafe {
                mpi::MPI_Comm_free(&mut communicator);
                if post.owns_mpi {
                    mpi::MPI_Finalize();
                }
            }
        }
    }

    /// Ends every rank. Returns only if the network has stopped.
    pub(crate) fn abort(&self, status: i32) {
        let post = self.post.lock();
        if post.communicator.is_some() {
            // SAFETY: MPI is initialised.
            unsafe { mpi::MPI_Abort(mpi::RSMPI_COMM_WORLD, status) };
        }
    }

    fn receive(&self, pe: usize, key: usize) -> Vec<u8> {
        let mut body = None;
        self.wait_until(|post| {
            if let Some(mut queue) = post.mail.remove(&(pe, key)) {
                body = queue.pop_front();
                post.mail.extend((!queue.is_empty()).then_some(((pe, key), queue)));
            }
            body.is_some()
        });
        body.expect("the wait ends when there is one")
    }

    fn wait_until(&self, mut is_over: impl FnMut(&mut Post) -> bool) {
        let mut last_message = Instant::now();
        loop {
            let mut post = self.post.lock();
            if is_over(&mut post) {
                return;
            }
            if post.poll() {
                last_message = Instant::now();
            }
            drop(post);
            let idle = last_message.elapsed();
            if idle > EAGER {
                thread::sleep(LONGEST_NAP.min(idle / NAP_DIVISOR));
            }
        }
    }
}

impl Post {
    /// Starts sending `bytes`, and returns what `sent` will be when they have gone.
    fn send(&mut self, pe: usize, bytes: Vec<u8>) -> usize {
        let communicator = self.communicator.expect("a call was under way during finalize");
        let (start, len) = (bytes.as_ptr().cast(), bytes.len() as c_int);
        // SAFETY: the transfer keeps the bytes.
        let request = unsafe {
            ask!(MPI_Isend(start, len, mpi::RSMPI_UINT8_T, pe as c_int, 0, communicator))
        };
        self.sending.push_back(Transfer { request, pe, bytes });
        self.sent + self.sending.len()
    }

    /// Sends a get, and returns the key that its answer will have.
    fn request(&mut self, pe: usize, address: usize, len: usize) -> usize {
        self.next_ticket += 1;
        self.send(pe, message(&[], Label { kind: GET, key: self.next_ticket, address, len }));
        self.next_ticket
    }

    /// Moves messages on without waiting, and says whether any left or arrived.
    fn poll(&mut self) -> bool {
        let communicator = self.communicator.expect("a call was under way during finalize");
        let sent = self.sent;
        while Transfer::pop_complete(&mut self.sending).is_some() {
            self.sent += 1;
        }
        while self.receiving.len() < IN_FLIGHT
            && let Some(transfer) = Transfer::accept(communicator)
        {
            self.receiving.push_back(transfer);
        }
        let mut arrived = false;
        while let Some(Transfer { pe, bytes, .. }) = Transfer::pop_complete(&mut self.receiving) {
            self.handle(pe, bytes);
            arrived = true;
        }
        arrived || self.sent > sent
    }

    fn handle(&mut self, pe: usize, mut body: Vec<u8>) {
        let Label { kind, key, address, len } = pop(&mut body);
        // SAFETY: the sender made sure of that, and the heap has the same addresses on every PE.
        let heap = |len| unsafe { Target::in_heap(address, len) };
        match kind {
            PUT => heap(body.len()).fill((&body).into()),
            GET => {
                let label = Label { kind: MAIL, key, ..Label::default() };
                self.send(pe, message(&[heap(len).source()], label));
            }
            _ => self.mail.entry((pe, key)).or_default().push_back(body),
        }
    }
}

impl Transfer {
    /// Starts receiving the next message, if one is waiting.
    fn accept(communicator: mpi::MPI_Comm) -> Option<Self> {
        // SAFETY: the buffer has the message's size, and the transfer keeps it.
        unsafe {
            let (mut found, mut handle) = (0, mpi::RSMPI_MESSAGE_NULL);
            let anyone = mpi::RSMPI_ANY_SOURCE;
            let status = ask!(MPI_Improbe(anyone, 0, communicator, &mut found, &mut handle));
            if found == 0 {
                return None;
            }
            let len = ask!(MPI_Get_count(&status, mpi::RSMPI_UINT8_T));
            let mut bytes = vec![0u8; len as usize];
            let start = bytes.as_mut_ptr().cast();
            let request = ask!(MPI_Imrecv(start, len, mpi::RSMPI_UINT8_T, &mut handle));
            Some(Self { request, pe: status.MPI_SOURCE as usize, bytes })
        }
    }

    fn pop_complete(queue: &mut VecDeque<Self>) -> Option<Self> {
        let (request, mut complete) = (&mut queue.front_mut()?.request, 0);
        // SAFETY: a request leaves its queue as soon as it completes, so this one is live.
        unsafe { mpi::MPI_Test(request, &mut complete, mpi::RSMPI_STATUS_IGNORE) };
        (complete != 0).then(|| queue.pop_front())?
    }
}

fn message(body: &[Source<'_, u8>], label: Label) -> Vec<u8> {
    let mut bytes = vec![0; body.iter().map(|part| part.len()).sum::<usize>() + size_of::<Label>()];
    let mut offset = 0;
    for &part in body.iter().chain(&[bytemuck::bytes_of(&label).into()]) {
        Target::from(&mut bytes[offset..]).fill(part);
        offset += part.len();
    }
    bytes
}

/// Takes a value off the end of `bytes`.
fn pop<T: Pod>(bytes: &mut Vec<u8>) -> T {
    let start = bytes.len() - size_of::<T>();
    bytemuck::pod_read_unaligned(bytes.drain(start..).as_slice())
}
