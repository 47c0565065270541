import java.io.File;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.pumice.*;
import org.pumice.PumiceException.Kind;

/** Run by test_java.py, in a folder that has the models. Standard input is an archive with one of them inside. */
public final class Checks {
    static final File MODEL = new File("modèle 🌋.pumice");
    static final Tensor IDS = Tensor.of(new long[] {3, 1, 4}, 3);
    static Tensor x;

    public static void main(String[] words) throws Exception {
        x = Tensor.allocate(DType.FLOAT32, 3, 8);
        x.getData().put(Files.readAllBytes(Paths.get("x.bin")));
        writesResults();
        loadsFromAnywhere(Long.parseLong(words[0]));
        takesNamesAndPlaces();
        keepsState();
        refusesBadCalls();
        refusesDamagedFiles();
        closes();
        System.out.println("passed");
    }

    static void writesResults() throws Exception {
        try (Program program = Program.load(MODEL, new Options().withPipelineCache(new File("kernels")))) {
            same(program.getMethods(), Arrays.asList("forward", "count"));
            same(program.inputs(null).toString(), "[x: FLOAT32[-1, 8], ids: INT64[-1]]");
            same(program.getWarning(), null);
            List<Tensor> results = program.run(x, IDS);
            same(results.toString(), "[FLOAT32[3, 4], INT64[3], FLOAT16[3, 4], BOOL[], FLOAT32[0, 4]]");
            for (int i = 0; i < results.size(); i++) {
                Files.write(Paths.get("out" + i + ".bin"), bytes(results.get(i)));
            }
        }
        same(new File("kernels").exists(), true);
    }

    static void loadsFromAnywhere(long offset) throws Exception {
        Path path = MODEL.toPath();
        ByteBuffer shifted = ByteBuffer.allocateDirect((int) MODEL.length() + 3);
        shifted.position(3);
        shifted.slice().put(Files.readAllBytes(path));
        for (Program program : Arrays.asList(
                 Program.load(ByteBuffer.wrap(Files.readAllBytes(path))), Program.load(shifted),
                 Program.load(FileChannel.open(path).map(FileChannel.MapMode.READ_ONLY, 0, MODEL.length())),
                 Program.load(0, offset, MODEL.length()))) {
            isFirstResult(program.run(x, IDS).get(0));
            program.close();
        }
    }

    static void takesNamesAndPlaces() throws Exception {
        try (Program program = Program.load(MODEL)) {
            Map<String, Tensor> named = new HashMap<>(Map.of("ids", IDS, "x", x));
            isFirstResult(program.run(null, named).get("scores"));
            named.put("y", named.remove("x"));
            fails(Kind.INPUT, "given", () -> program.run(null, named));

            ByteBuffer place = ByteBuffer.allocateDirect(100).position(4);
            List<ByteBuffer> places = Arrays.asList(place, null, null, null, null);
            isFirstResult(program.run(null, List.of(x, IDS), places).get(0));
            isFirstResult(Tensor.wrap(place, DType.FLOAT32, 3, 4));
            place.position(90);
            fails(Kind.INPUT, "", () -> program.run(null, List.of(x, IDS), places));
        }
    }

    static void keepsState() {
        try (Program program = Program.load(MODEL)) {
            Tensor step = Tensor.of(new int[] {2}, 1);
            same(program.run("count", step).get(0).toIntArray()[0], 12);
            same(step.toIntArray()[0], 3); // The model changes it.
            program.saveState(new File("état"));
            IntStream.range(0, 40).parallel().forEach(i -> program.run("count", Tensor.of(new int[] {1}, 1)));
            same(program.run("count", step).get(0).toIntArray()[0], 55);
            program.loadState(new File("état"));
            same(program.run("count", step).get(0).toIntArray()[0], 16);
            program.reset();
            same(program.run("count", step).get(0).toIntArray()[0], 15);
            fails(Kind.FILE, "", () -> program.loadState(new File("x.bin")));
        }
    }

    static void refusesBadCalls() throws Exception {
        try (Program program = Program.load(MODEL)) {
            fails(Kind.INPUT, "dtype", () -> program.run(IDS, x));
            fails(Kind.INPUT, "", () -> program.run(x));
            fails(Kind.INPUT, "", () -> program.run(x, IDS, IDS));
            fails(Kind.INPUT, "99", () -> program.run(x, Tensor.of(new long[] {0, 99, 0}, 3)));
            fails(Kind.INPUT, "no method", () -> program.run("backward", x));
            raises(NullPointerException.class, () -> program.run(x, null));
            isFirstResult(program.run(x, IDS).get(0));
        }
        fails(Kind.DEVICE, "", () -> Program.load(MODEL, new Options().withDevice("no such device")));
        raises(IllegalArgumentException.class, () -> Tensor.of(new float[3], 2, 2));
        raises(IllegalArgumentException.class, () -> Tensor.allocate(DType.INT8, -1, -1));
        raises(IllegalArgumentException.class, () -> Tensor.allocate(DType.INT8, 1L << 32, 1L << 32));
        raises(IllegalArgumentException.class, () -> Tensor.wrap(ByteBuffer.allocate(4), DType.INT8, 4));
        raises(IllegalArgumentException.class, () -> Tensor.wrap(ByteBuffer.allocateDirect(3), DType.INT32, 1));
        raises(IllegalArgumentException.class, () -> Tensor.wrap(x.getData().asReadOnlyBuffer(), DType.INT8, 4));
        raises(IllegalStateException.class, IDS::toFloatArray);
    }

    static void refusesDamagedFiles() throws Exception {
        byte[] whole = Files.readAllBytes(MODEL.toPath());
        for (int at = 0; at < whole.length; at += 1 + at / 8) {
            byte[] changed = whole.clone(), cut = Arrays.copyOf(whole, at);
            changed[at] ^= 4;
            fails(Kind.FILE, "", () -> Program.load(ByteBuffer.wrap(changed)));
            fails(Kind.FILE, "", () -> Program.load(ByteBuffer.wrap(cut)));
        }
        fails(Kind.FILE, "absent 🌋", () -> Program.load(new File("absent 🌋")));
        fails(Kind.FILE, "", () -> Program.load(-1, 0, 0));
        fails(Kind.FILE, "", () -> Program.load(0, 1L << 40, 8));
    }

    static void closes() throws Exception {
        Program program = Program.load(MODEL);
        Tensor result = program.run(x, IDS).get(0);
        program.close();
        program.close();
        program.interrupt();
        isFirstResult(result);
        raises(IllegalStateException.class, () -> program.run(x, IDS));
    }

    static byte[] bytes(Tensor tensor) {
        byte[] bytes = new byte[tensor.getData().remaining()];
        tensor.getData().get(bytes);
        return bytes;
    }

    static void isFirstResult(Tensor tensor) throws Exception {
        same(Arrays.toString(bytes(tensor)), Arrays.toString(Files.readAllBytes(Paths.get("out0.bin"))));
    }

    static void same(Object got, Object wanted) {
        if (!java.util.Objects.equals(got, wanted)) {
            throw new AssertionError(got + " is not " + wanted);
        }
    }

    static <T extends Throwable> T raises(Class<T> kind, Runnable action) {
        try {
            action.run();
        } catch (RuntimeException error) {
            return kind.cast(error);
        }
        throw new AssertionError("There was no " + kind);
    }

    static void fails(Kind kind, String words, Runnable action) {
        PumiceException error = raises(PumiceException.class, action);
        if (error.getKind() != kind || !error.getMessage().contains(words)) {
            throw new AssertionError("It is not " + kind + " with '" + words + "'", error);
        }
    }
}
