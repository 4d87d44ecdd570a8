//! Reaching PEs through MPI.
//!
//! Only non-blocking sends and receives are used, which every MPI has on every network. MPI's own
//! waits spin, and its one-sided calls may need the target to call MPI. Here a thread that waits
//! polls and sleeps in turn, and one more thread does so for ever, to serve puts, gets and
//! updates while the program computes.
//!
//! Messages from one PE are handled in the order that it sent them. MPI only ever sees copies, so
//! it never touches managed memory.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable, bytes_of};
use mpi_sys as mpi;
use parking_lot::Mutex;
use uvm::{Result, fail};

use crate::Target;
use crate::blocks::Blocks;
use crate::launcher::Launcher;
use crate::round::{Call, Deal, Note, PIECE, Round, Seat};
use crate::segment::Segment;
use crate::table::SLOTS;
use crate::update::{Change, Word};

/// A waiting thread sleeps for this part of the time since it last saw a message, up to a limit.
const NAP_DIVISOR: u32 = 8;
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// For this long after a message it does not sleep, since even the shortest sleep is longer.
const EAGER: Duration = Duration::from_micros(30);
/// How many pieces of a put or a get are under way at once.
const IN_FLIGHT: usize = 16;

/// Store the body in `blocks`, from `offset` on.
const PUT: usize = 0;
/// Send a piece of `blocks` back, from `offset` on, as mail for `key`.
const GET: usize = 1;
/// Keep the body for the thread that waits for `key`: a team's slot, or the ticket of a get.
const MAIL: usize = 2;
/// Make the change that is the body to `blocks`. Unless `key` is 0, mail back what it found.
const UPDATE: usize = 3;

/// What ends each message, after its body.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Label {
    kind: usize,
    key: usize,
    blocks: Blocks,
    offset: usize,
}

impl Label {
    fn mail(key: usize) -> Self {
        Self { kind: MAIL, key, ..Self::default() }
    }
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
    /// This PE's segment and its place there, whose bell rings for each put that arrives.
    home: Option<(Arc<Segment>, usize)>,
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
    pub(crate) fn start(launcher: Option<Launcher>) -> Result<Option<(Self, usize, usize)>> {
        // SAFETY: these may be called at any time.
        let (owns_mpi, finalized) =
            unsafe { (ask!(MPI_Initialized()) == 0, ask!(MPI_Finalized()) != 0) };
        if finalized {
            fail!(InvalidOperation, "MPI has been finalized already");
        }
        if owns_mpi && launcher.is_none() {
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
            home: None,
        }));
        let [network, server] =
            [Arc::clone(&post), post].map(|post| Self { post, quieting: Mutex::new(()) });
        uvm::spawn("uvm-mpi", move || server.wait_until(|post| post.communicator.is_none()))?;
        let checked = launcher.map_or(Ok(()), |launcher| launcher.check_ranks(pes as usize));
        checked.inspect_err(|_| network.stop())?;
        Ok(Some((network, pe as usize, pes as usize)))
    }

    /// Has the puts that arrive ring the bell of `place` in `segment`.
    pub(crate) fn ring_at(&self, segment: &Arc<Segment>, place: usize) {
        self.post.lock().home = Some((Arc::clone(segment), place));
    }

    /// Runs `round` up a binomial tree and down again.
    pub(crate) fn round(&self, call: Call<'_>, round: Round<'_>) -> Note {
        let Call { seats, rank, .. } = call;
        let children = (0..rank.trailing_zeros())
            .map_while(|level| seats.get(rank + (1 << level)))
            .collect::<Vec<_>>();
        let send = |to: &Seat, note: &Note, data: &[u8]| {
            let message = [data, bytes_of(note), bytes_of(&Label::mail(to.slot))].concat();
            self.post.lock().send(to.pe, message)
        };
        let receive = |from: &Seat| {
            let mut data = self.receive(from.pe, seats[rank].slot);
            (pop::<Note>(&mut data), data)
        };

        let (mut note, mut data) = (*call.note, vec![0; round.input.len()]);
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
        if !note.is_failure() {
            round.output.fill((&data).into());
        }
        note
    }

    /// Runs a round, and then sends each member its parcel.
    pub(crate) fn deal(&self, call: Call<'_>, deal: Deal<'_>) -> Note {
        let note = self.round(call, Round::empty());
        if note.is_failure() {
            return note;
        }
        let (mut parcel, mut count) = (vec![0; deal.len], 0);
        for (rank, seat) in call.seats.iter().enumerate() {
            if rank == 0 || !deal.is_alike {
                (deal.give)(rank, &mut parcel);
            }
            let message = [&parcel, bytes_of(&Label::mail(seat.slot))].concat();
            count = self.post.lock().send(seat.pe, message);
        }
        for (rank, seat) in call.seats.iter().enumerate() {
            (deal.take)(rank, &self.receive(seat.pe, call.seats[call.rank].slot));
        }
        self.wait_until(|post| post.sent >= count);
        note
    }

    /// Starts copying `source` to `pe`'s `target`.
    ///
    /// # Safety
    ///
    /// `source` is readable, and `target` is symmetric memory of that PE.
    pub(crate) unsafe fn put(&self, pe: usize, target: Blocks, source: Blocks) {
        for offset in (0..source.size()).step_by(PIECE) {
            let label = Label { kind: PUT, key: 0, blocks: target, offset };
            // SAFETY: passed on to the caller.
            self.write(pe, unsafe { piece(source, offset, label) });
        }
    }

    /// Fills `target` from `pe`'s `source`.
    ///
    /// # Safety
    ///
    /// `target` is writable, and `source` is symmetric memory of that PE.
    pub(crate) unsafe fn get(&self, pe: usize, target: Blocks, source: Blocks) {
        for batch in Vec::from_iter((0..source.size()).step_by(PIECE)).chunks(IN_FLIGHT) {
            let ask = |&offset: &usize| {
                let label = Label { kind: GET, key: 0, blocks: source, offset };
                self.post.lock().request(pe, &[], label)
            };
            let tickets: Vec<usize> = batch.iter().map(ask).collect();
            for (&offset, ticket) in batch.iter().zip(tickets) {
                // SAFETY: passed on to the caller.
                unsafe { target.write(offset, &self.receive(pe, ticket)) };
            }
        }
    }

    /// Changes `pe`'s `target`. If `fetches`, it waits for that, and returns what was there.
    ///
    /// # Safety
    ///
    /// `target` is an aligned integer of the change's type, in symmetric memory of that PE.
    pub(crate) unsafe fn update(
        &self,
        pe: usize,
        target: Blocks,
        change: Change,
        fetches: bool,
    ) -> Word {
        let label = Label { kind: UPDATE, key: 0, blocks: target, offset: 0 };
        if !fetches {
            self.write(pe, [bytes_of(&change), bytes_of(&label)].concat());
            return Word::default();
        }
        let ticket = self.post.lock().request(pe, bytes_of(&change), label);
        pop(&mut self.receive(pe, ticket))
    }

    /// Starts sending a message that the next quiet must wait for.
    fn write(&self, pe: usize, message: Vec<u8>) {
        self.wait_until(|post| post.sending.len() < IN_FLIGHT);
        let mut post = self.post.lock();
        post.send(pe, message);
        post.written.insert(pe);
    }

    /// Waits until every put so far has been stored. An empty get does that for one PE.
    pub(crate) fn quiet(&self) {
        // Another thread's quiet may have taken over our puts, so it must end first.
        let _turn = self.quieting.lock();
        let written = std::mem::take(&mut self.post.lock().written);
        let empty = Label { kind: GET, ..Label::default() };
        let tickets: Vec<_> =
            written.into_iter().map(|pe| (pe, self.post.lock().request(pe, &[], empty))).collect();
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

    /// Sends a message that is answered, and returns the key that its answer will have.
    fn request(&mut self, pe: usize, body: &[u8], label: Label) -> usize {
        self.next_ticket += 1;
        self.send(pe, [body, bytes_of(&Label { key: self.next_ticket, ..label })].concat());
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
        let Label { kind, key, blocks, offset } = pop(&mut body);
        // SAFETY: the sender checked that the blocks are symmetric memory of this PE.
        unsafe {
            match kind {
                PUT => blocks.write(offset, &body),
                GET => _ = self.send(pe, piece(blocks, offset, Label::mail(key))),
                UPDATE => {
                    let found = pop::<Change>(&mut body).apply(blocks.extent().start);
                    if key != 0 {
                        self.send(pe, [&found, bytes_of(&Label::mail(key))].concat());
                    }
                }
                _ => self.mail.entry((pe, key)).or_default().push_back(body),
            }
        }
        if let (PUT | UPDATE, Some((segment, place))) = (kind, &self.home) {
            segment.bell(*place).ring_if_armed();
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

/// A message of `label` and the piece of `blocks` that begins at `offset`.
///
/// # Safety
///
/// They are readable.
unsafe fn piece(blocks: Blocks, offset: usize, label: Label) -> Vec<u8> {
    let len = PIECE.min(blocks.size() - offset);
    let mut message = vec![0; len + size_of::<Label>()];
    // SAFETY: passed on to the caller.
    unsafe { blocks.read(offset, &mut message[..len]) };
    message[len..].copy_from_slice(bytes_of(&label));
    message
}

/// Takes a value off the end of `bytes`.
fn pop<T: Pod>(bytes: &mut Vec<u8>) -> T {
    let start = bytes.len() - size_of::<T>();
    bytemuck::pod_read_unaligned(bytes.drain(start..).as_slice())
}
