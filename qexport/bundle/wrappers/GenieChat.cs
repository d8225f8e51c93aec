// Chats with a qexport bundle, or embeds texts with one, through Qualcomm's Genie runtime. It needs .NET 8.
#nullable enable
using System;
using System.IO;
using System.Linq;
using System.Runtime.ExceptionServices;
using System.Runtime.InteropServices;
using System.Text;
using System.Text.Encodings.Web;
using System.Text.RegularExpressions;
using System.Threading;

namespace Qexport;

public sealed class PromptTooLongException(int tokens, int limit)
    : Exception($"With the turns before it, the prompt has {tokens} tokens, and at most {limit} fit.");

/// <summary>Loading and asking take seconds, so call them on one background thread.</summary>
public sealed class GenieChat : IDisposable
{
    const string Placeholder = "{prompt}";
    readonly string firstTurn;
    readonly string? laterTurn;
    readonly string[] stopTokens;
    readonly int limit;
    IntPtr dialog;
    bool isFirst = true;

    public GenieChat(string bundle)
    {
        string Read(string name) => File.ReadAllText(Path.Combine(bundle, name));
        firstTurn = Read("first_turn.txt");
        laterTurn = File.Exists(Path.Combine(bundle, "later_turn.txt")) ? Read("later_turn.txt") : null;
        stopTokens = Read("stop_tokens.txt").Split('\n');
        limit = int.Parse(Read("longest_prompt.txt"));
        Genie.Check(Genie.GenieDialogConfig_createFromJson(Genie.Config(bundle), out var config), "read the config");
        int status = Genie.GenieDialog_create(config, out dialog);
        Genie.GenieDialogConfig_free(config);
        Genie.Check(status, "load the model. Check the chip and the QAIRT version in README.md");
    }

    /// <summary>
    /// Gives the answer to onText piece by piece. Returns false if it was cancelled, which ends it at its
    /// next token, or if it filled the context. A prompt that is too long leaves the conversation as it was.
    /// </summary>
    public bool Ask(string text, Action<string> onText, CancellationToken cancellation = default)
    {
        ObjectDisposedException.ThrowIf(dialog == IntPtr.Zero, this);
        if (text.Contains('\0')) throw new ArgumentException("Genie would cut the text at its NUL character.");
        if (!isFirst && laterTurn == null) Reset(); // some templates take a single turn
        // Genie applies no chat template. The text goes where the turn's last placeholder is.
        string turn = isFirst ? firstTurn : laterTurn!;
        int place = turn.LastIndexOf(Placeholder, StringComparison.Ordinal);
        byte[] prompt = Genie.Utf8(turn[..place] + text + turn[(place + Placeholder.Length)..]);
        int tokens = CountTokens(prompt);
        if (tokens > limit) throw new PromptTooLongException(tokens, limit);

        var decoder = Encoding.UTF8.GetDecoder(); // a token can end in the middle of a character
        ExceptionDispatchInfo? failure = null; // which must not pass through Genie's code
        bool isStart = true, hasStopped = false;
        Genie.OnText onPiece = (pointer, part, user) =>
        {
            int size = 0;
            while (pointer != IntPtr.Zero && Marshal.ReadByte(pointer, size) != 0) size++;
            if (hasStopped || size == 0) return;
            var (bytes, characters) = (new byte[size], new char[size + 4]);
            Marshal.Copy(pointer, bytes, 0, size);
            var piece = new string(characters, 0, decoder.GetChars(bytes, characters, false));
            string shown = isStart && piece.StartsWith(' ') ? piece[1..] : piece;
            isStart &= piece == "";
            try
            {
                if (shown != "" && !stopTokens.Contains(piece) && !cancellation.IsCancellationRequested) onText(shown);
            }
            catch (Exception error)
            {
                failure = ExceptionDispatchInfo.Capture(error);
            }
            hasStopped = failure != null || cancellation.IsCancellationRequested;
            if (hasStopped) Genie.GenieDialog_signal(dialog, Genie.Abort);
        };
        isFirst = false;
        int status = Genie.GenieDialog_query(dialog, prompt, Genie.WholePrompt, onPiece, IntPtr.Zero);
        failure?.Throw();
        return Genie.Check(status, "answer") == 0 && !hasStopped;
    }

    public void Reset()
    {
        ObjectDisposedException.ThrowIf(dialog == IntPtr.Zero, this);
        Genie.Check(Genie.GenieDialog_reset(dialog), "reset the dialog");
        isFirst = true;
    }

    public void Dispose()
    {
        if (dialog != IntPtr.Zero) Genie.GenieDialog_free(dialog);
        dialog = IntPtr.Zero;
    }

    /// <summary>Counts the prompt's tokens, with the conversation so far and the token that closes it.</summary>
    int CountTokens(byte[] prompt)
    {
        var held = new int[4];
        Genie.Allocate allocate = (nuint size, out IntPtr memory) => memory = Marshal.AllocHGlobal((nint)size);
        Genie.Check(Genie.GenieDialog_getValue(dialog, Genie.Occupancy, allocate, out _, held), "count tokens");
        Genie.Check(Genie.GenieDialog_getTokenizer(dialog, out var tokenizer), "count tokens");
        Genie.Check(Genie.GenieTokenizer_encode(tokenizer, prompt, allocate, out var ids, out int count), "count tokens");
        Marshal.FreeHGlobal(ids);
        return held[0] + Math.Sign(held[0]) + count;
    }
}

public enum TextKind { Text, Query, Passage }

/// <summary>For an embedding model's bundle. Genie cuts the end of a text that is too long.</summary>
public sealed class GenieEmbedder : IDisposable
{
    readonly string bundle;
    IntPtr embedder;

    public GenieEmbedder(string bundle)
    {
        this.bundle = bundle;
        Genie.Check(Genie.GenieEmbeddingConfig_createFromJson(Genie.Config(bundle), out var config), "read the config");
        int status = Genie.GenieEmbedding_create(config, out embedder);
        Genie.GenieEmbeddingConfig_free(config);
        Genie.Check(status, "load the model. Check the chip and the QAIRT version in README.md");
    }

    public float[] Embed(string text, TextKind kind = TextKind.Text)
    {
        ObjectDisposedException.ThrowIf(embedder == IntPtr.Zero, this);
        if (text.Trim() == "" || text.Contains('\0')) throw new ArgumentException("The text is empty or has a NUL character.");
        string prefix = File.ReadAllText(Path.Combine(bundle, $"{kind.ToString().ToLowerInvariant()}_prefix.txt"));
        float[] vector = [];
        Genie.OnVector onVector = (sizes, rank, values, user) =>
        {
            vector = new float[Marshal.ReadInt32(sizes, 4 * (rank - 1))];
            Marshal.Copy(values, vector, 0, vector.Length);
        };
        Genie.Check(Genie.GenieEmbedding_generate(embedder, Genie.Utf8(prefix + text), onVector, IntPtr.Zero), "embed");
        return vector;
    }

    public void Dispose()
    {
        if (embedder != IntPtr.Zero) Genie.GenieEmbedding_free(embedder);
        embedder = IntPtr.Zero;
    }
}

/// <summary>All that an app needs of Genie. A negative status is an error, and a positive one a warning.</summary>
static class Genie
{
    public const int WholePrompt = 0, Occupancy = 0, Abort = 1;

    public static int Check(int status, string action) =>
        status >= 0 ? status : throw new InvalidOperationException($"Genie cannot {action} (status {status}).");

    public static byte[] Utf8(string text) => Encoding.UTF8.GetBytes(text + '\0');

    /// <summary>Reads Genie's config, and makes absolute each value that names a file of the bundle.</summary>
    public static byte[] Config(string bundle)
    {
        string json = File.ReadAllText(Path.Combine(bundle, "genie_config.json"));
        return Utf8(Regex.Replace(json, @"""((?:[^""\\]|\\.)*)""(\s*:)?", found =>
        {
            string value = found.Groups[1].Value, path = Path.Join(Path.GetFullPath(bundle), value);
            bool isPath = !found.Groups[2].Success && value.Any(char.IsLetter) && Path.Exists(path);
            return isPath ? $"\"{JavaScriptEncoder.Default.Encode(path)}\"" : found.Value;
        }));
    }

    public delegate void OnText(IntPtr piece, int part, IntPtr user);
    public delegate void OnVector(IntPtr sizes, int rank, IntPtr values, IntPtr user);
    public delegate void Allocate(nuint size, out IntPtr memory);

    [DllImport("Genie")] public static extern int GenieDialogConfig_createFromJson(byte[] json, out IntPtr config);
    [DllImport("Genie")] public static extern int GenieDialogConfig_free(IntPtr config);
    [DllImport("Genie")] public static extern int GenieDialog_create(IntPtr config, out IntPtr dialog);
    [DllImport("Genie")] public static extern int GenieDialog_query(IntPtr dialog, byte[] text, int part, OnText onText, IntPtr user);
    [DllImport("Genie")] public static extern int GenieDialog_signal(IntPtr dialog, int action);
    [DllImport("Genie")] public static extern int GenieDialog_getValue(IntPtr dialog, int key, Allocate allocate, out int type, [Out] int[] value);
    [DllImport("Genie")] public static extern int GenieDialog_getTokenizer(IntPtr dialog, out IntPtr tokenizer);
    [DllImport("Genie")] public static extern int GenieTokenizer_encode(IntPtr tokenizer, byte[] text, Allocate allocate, out IntPtr ids, out int count);
    [DllImport("Genie")] public static extern int GenieDialog_reset(IntPtr dialog);
    [DllImport("Genie")] public static extern int GenieDialog_free(IntPtr dialog);
    [DllImport("Genie")] public static extern int GenieEmbeddingConfig_createFromJson(byte[] json, out IntPtr config);
    [DllImport("Genie")] public static extern int GenieEmbeddingConfig_free(IntPtr config);
    [DllImport("Genie")] public static extern int GenieEmbedding_create(IntPtr config, out IntPtr embedder);
    [DllImport("Genie")] public static extern int GenieEmbedding_generate(IntPtr embedder, byte[] text, OnVector onVector, IntPtr user);
    [DllImport("Genie")] public static extern int GenieEmbedding_free(IntPtr embedder);
}
